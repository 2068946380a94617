# A scheduler, workers and MinIO on one machine. docs/clusters.md has the steps.
name: ehrscale

x-ehrscale: &ehrscale
  image: ehrscale
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [cluster]

x-storage-access: &storage-access
  AWS_ENDPOINT_URL: https://minio:9000
  AWS_CA_BUNDLE: /run/secrets/ca.pem
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a user name for the storage}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a password for the storage}
  AWS_EC2_METADATA_DISABLED: "true"

services:
  scheduler:
    <<: *ehrscale
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: >-
      dask scheduler --protocol tls --port 8786
      --tls-ca-file /run/secrets/ca.pem
      --tls-cert /run/secrets/scheduler.pem --tls-key /run/secrets/scheduler.key
      --preload ehrscale.cluster.tls
      --no-dashboard --dashboard-address 127.0.0.1:0
    environment: {DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"}
    secrets: [ca.pem, scheduler.pem, scheduler.key]
    networks: [cluster, outside]
    ports: ["${EHRSCALE_BIND:-127.0.0.1}:8786:8786"]

  worker:
    <<: *ehrscale
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 3GB
      --tls-ca-file /run/secrets/ca.pem
      --tls-cert /run/secrets/worker.pem --tls-key /run/secrets/worker.key
      --preload ehrscale.cluster.tls --preload-nanny ehrscale.cluster.tls
      --no-dashboard --dashboard-address 127.0.0.1:0
    environment:
      <<: *storage-access
      DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
    secrets: [ca.pem, worker.pem, worker.key]
    deploy: {replicas: 2}
    depends_on:
      scheduler: {condition: service_started}
      bucket: {condition: service_completed_successfully}

  minio:
    # MinIO's makers may not publish the release that you want: name any image of it here.
    image: ${MINIO_IMAGE:-minio/minio}
    entrypoint: []
    command: >-
      minio server /mnt/data --address :9000 --console-address 127.0.0.1:9001
      --certs-dir /run/secrets
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: ${AWS_ACCESS_KEY_ID:?choose a user name for the storage}
      MINIO_ROOT_PASSWORD: ${AWS_SECRET_ACCESS_KEY:?choose a password for the storage}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    secrets:
      - {source: storage.pem, target: public.crt}
      - {source: storage.key, target: private.key}
    volumes: ["data:/mnt/data"]
    networks: [cluster, outside]
    ports: ["${EHRSCALE_BIND:-127.0.0.1}:9000:9000"]

  bucket:
    <<: *ehrscale
    command:
      - sh
      - -c
      - >-
        for attempt in 1 2 3 4 5 6 7 8 9 10; do
        python -c "import s3fs; s3fs.S3FileSystem().makedirs('ehrscale', exist_ok=True)" && exit;
        sleep 3; done; exit 1
    restart: "no"
    environment: *storage-access
    secrets: [ca.pem]
    depends_on: [minio, scheduler]

networks:
  # XGBoost's traffic between workers is not encrypted, so workers are on this network alone.
  cluster: {internal: true}
  outside: {}

volumes:
  data: {}

secrets:
  ca.pem: {file: certificates/ca.pem}
  scheduler.pem: {file: certificates/scheduler.pem}
  scheduler.key: {file: certificates/scheduler.key}
  worker.pem: {file: certificates/worker.pem}
  worker.key: {file: certificates/worker.key}
  storage.pem: {file: certificates/storage.pem}
  storage.key: {file: certificates/storage.key}
