# From the repository's root: docker build --file deploy/Dockerfile --tag ehrscale .
FROM python:3.15-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
COPY ehrscale ehrscale
ENV UV_PROJECT_ENVIRONMENT=/opt/ehrscale
RUN uv sync --frozen --no-dev --no-editable --extra s3 --compile-bytecode

FROM python:3.15-slim
RUN useradd --uid 10001 --create-home ehrscale
COPY --from=build /opt/ehrscale /opt/ehrscale
# Dask owns the cores. Left alone, Polars would size a pool to the machine in every worker.
ENV PATH=/opt/ehrscale/bin:$PATH POLARS_MAX_THREADS=1 NUMBA_CACHE_DIR=/tmp/numba
USER 10001
WORKDIR /tmp
CMD ["ehrscale", "--help"]
