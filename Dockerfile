FROM python:3.11-slim AS build
# The image has no pip, so its extras are chosen here: docker build --build-arg EXTRAS=stream,ray .
ARG EXTRAS=grpc,onnx,stream
COPY pyproject.toml README.md /src/
COPY cpu_tbe /src/cpu_tbe
COPY server /src/server
COPY quant /src/quant
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --quiet "/src[$EXTRAS]" \
 && /opt/venv/bin/pip uninstall --yes --quiet pip setuptools

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
RUN mkdir /state && chown 10001:10001 /state

# Everything that is written goes under /state, so the root can be read-only.
# Numba's own thread pool needs no system library, and the engine lets only one caller into it at a time.
ENV PATH=/opt/venv/bin:$PATH \
    CPU_TBE_HOST=0.0.0.0 \
    CPU_TBE_STATE_DIR=/state/updates \
    NUMBA_CACHE_DIR=/state/kernels \
    NUMBA_THREADING_LAYER=workqueue \
    ORT_DISABLE_TELEMETRY=1 \
    TMPDIR=/state
USER 10001:10001
VOLUME /state
EXPOSE 8000

# The first start on a new volume compiles the kernels.
HEALTHCHECK --start-period=5m --interval=10s --timeout=5s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('CPU_TBE_PORT', 8000))); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["cpu-tbe"]
CMD ["serve", "/model"]
