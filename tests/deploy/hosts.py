"""Test hosts: network namespaces on a bridge of their own, with no route anywhere else."""

import os
import shlex
import subprocess
import sys
import uuid

from tests.clusters import kill


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Hosts:
    """Each command sees its own /run/secrets and /mnt, and not the test's folder."""

    def __init__(self, folder, names):
        self._folder, self._prefix, self._processes = folder, f"e{uuid.uuid4().hex[:6]}", []
        self._names = ["switch", *names]
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}

    def __enter__(self):
        switch = f"{self._prefix}-switch"
        for name in self._names:
            ip("netns", "add", f"{self._prefix}-{name}")
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, (name, address) in enumerate(self.addresses.items()):
            host, port = f"{self._prefix}-{name}", f"port{number}"
            ip("-n", switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", host)
            ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", host, "link", "set", link, "up")
        lines = [
            "127.0.0.1 localhost",
            *(f"{a} {n} ehrscale-{n}" for n, a in self.addresses.items()),
        ]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")
        return self

    def __exit__(self, *_):
        for process in self._processes:
            kill(process)
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{name}"], check=False)

    def start(self, name, command, environment, secrets, **options):
        setup = [
            f"hostname {name}",
            f"mount --bind {self._folder / 'hosts'} /etc/hosts",
            "mount -t tmpfs none /run && mount -t tmpfs none /mnt && mkdir /run/secrets /mnt/tmp",
            "ln -s secrets /run/tls",
            *(f"cp {source} /run/secrets/{target}" for target, source in secrets.items()),
            f"mount -t tmpfs none {self._folder} && cd /mnt/tmp",
            f"exec {shlex.join(map(str, command))}",
        ]
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        isolated = ["ip", "netns", "exec", f"{self._prefix}-{name}", "unshare", "--mount", "--uts"]
        process = subprocess.Popen(
            [*isolated, "sh", "-c", " && ".join(setup)],
            env={"PATH": path, "HOME": "/mnt/tmp", "TMPDIR": "/mnt/tmp"} | environment,
            start_new_session=True,
            text=True,
            **options,
        )
        self._processes.append(process)
        return process

    def run(self, *arguments):
        process = self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=240)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
