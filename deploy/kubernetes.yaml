# A cluster for the Dask operator. docs/clusters.md has the steps, and the two secrets to make.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: ehrscale
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: &image ehrscale:0.1.0  # Build deploy/Dockerfile, and name your copy here.
          command: [dask, scheduler]
          args:
            - --protocol=tls
            - --port=8786
            - --tls-ca-file=/run/tls/ca.pem
            - --tls-cert=/run/tls/scheduler.pem
            - --tls-key=/run/tls/scheduler.key
            - --preload=ehrscale.cluster.tls
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          env:
            - &encryption {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
          ports:
            - {name: tcp-comm, containerPort: 8786}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: tls, mountPath: /run/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: ehrscale-tls
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: scheduler.pem, path: scheduler.pem}
              - {key: scheduler.key, path: scheduler.key}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: ehrscale
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: *pod-security
      containers:
        - name: worker
          image: *image
          command: [dask, worker]
          args:
            - --nthreads=1
            - --memory-limit=3GB
            - --tls-ca-file=/run/tls/ca.pem
            - --tls-cert=/run/tls/worker.pem
            - --tls-key=/run/tls/worker.key
            - --preload=ehrscale.cluster.tls
            - --preload-nanny=ehrscale.cluster.tls
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          env:
            - *encryption
            # The operator would fill in a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://ehrscale-scheduler:8786"}
          envFrom:
            - secretRef: {name: ehrscale-storage}
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext: *container-security
          volumeMounts: *mounts
      volumes:
        - name: tls
          secret:
            secretName: ehrscale-tls
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: worker.pem, path: worker.pem}
              - {key: worker.key, path: worker.key}
---
# XGBoost's traffic between workers is not encrypted, so only the cluster's own pods reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ehrscale
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: ehrscale}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: ehrscale}
    # Clients in the namespace carry this label, and still need their certificate.
    - from:
        - podSelector:
            matchLabels: {ehrscale-client: "true"}
      ports:
        - {protocol: TCP, port: 8786}
