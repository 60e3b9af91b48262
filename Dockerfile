# CPU:   docker build -t nextpick .
# CUDA:  docker build -t nextpick --build-arg TORCH=cu132 .    and run it with --gpus all
FROM python:3.14-slim AS build
ARG TORCH=cpu
WORKDIR /source
RUN pip install --no-cache-dir uv && python -m venv /opt/nextpick
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --python /opt/nextpick --link-mode copy --compile-bytecode \
    --constraints constraints.txt --torch-backend $TORCH '.[faiss,s3]'

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home nextpick && install -d -o nextpick -m 700 /data
COPY --from=build /opt/nextpick /opt/nextpick
ENV PATH=/opt/nextpick/bin:$PATH NEXTPICK_HOME=/data NUMBA_CACHE_DIR=/data/kernels
USER nextpick
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
CMD ["nextpick", "serve", "--host", "0.0.0.0", "--port", "8000"]
