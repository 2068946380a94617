"""The lineage of a version: what identifies each step, and the files that it was made from."""

from collections.abc import Sequence

from ehrscale.core.fingerprints import fingerprint
from ehrscale.pipeline.summary.data import Summary
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.records import SourceFile, content_of

_FINGERPRINT_LENGTH = 16


def lineage(manifest: AnyManifest) -> Summary:
    """Trace a version from its model back to its source files.

    Args:
        manifest: The version. None of its parts is read. A study stands for its first data set.

    Returns:
        `model`, `features` (by block), `cohort`, `events` and `fitted`, with None for a step that
        the version lacks. Steps with the same `content` hold the same bytes.
    """
    manifest = manifest.as_pipeline()
    steps: Summary = dict.fromkeys(["model", "features", "cohort", "events", "fitted"])
    events = manifest.events
    if model := manifest.model:
        steps["model"] = {"content": _content(model.weights), "settings": model.spec}
    steps["features"] = {
        name: {
            "content": _content(block.parts or block.layers),
            "kernels": block.kernels[:_FINGERPRINT_LENGTH],
            "settings": block.spec,
        }
        for name, block in manifest.features.items()
    }
    if cohort := manifest.cohort:
        label_files = manifest.source_files[len(events.sources) :]
        steps["cohort"] = {
            "content": _content([*cohort.parts, *cohort.deltas]),
            "files": _files(label_files),
        }
    steps["events"] = {"content": _content(events.segments), "files": _files(events.sources)}
    steps["events"]["stored_by"] = manifest.built_on
    if origin := manifest.origin:
        steps["fitted"] = {
            "version": origin.reference,
            "files": _files(origin.sources),
            "spec": origin.spec,
        }
    return steps


def _content(record: object) -> str:
    return fingerprint(content_of(record))[:_FINGERPRINT_LENGTH]


def _files(sources: Sequence[SourceFile]) -> list[Summary]:
    fields = {"url", "table", "size", "checksum", "rows"}
    # A synthetic source has no size, and is no file.
    return [source.model_dump(include=fields) for source in sources if source.size]
