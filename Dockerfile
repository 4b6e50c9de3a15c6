FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/shapward \
 && /opt/shapward/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source

FROM python:3.12-slim
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home shapward \
 && install --directory --owner shapward --group shapward --mode 700 /data
COPY --from=build /opt/shapward /opt/shapward
ENV PATH=/opt/shapward/bin:$PATH
ENV SHAPWARD_DATA_DIR=/data
ENV SHAPWARD_HOST=0.0.0.0
# The installation directory is read-only for the runtime user. numba compiles kernels for the host CPU
# on first use and caches them in NUMBA_CACHE_DIR.
ENV NUMBA_CACHE_DIR=/data/cache/numba
ENV MPLCONFIGDIR=/data/cache/matplotlib
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["shapward"]
CMD ["serve"]
