# docker build --tag llm-kvstore --file docker/Dockerfile .

FROM python:3.11-slim AS build
COPY . /src
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /opt/kvstore/dist /src \
 && python -m venv --without-pip /opt/kvstore \
 && python -m pip --python /opt/kvstore/bin/python install --no-cache-dir /opt/kvstore/dist/*.whl

FROM python:3.11-slim
COPY --from=build /opt/kvstore /opt/kvstore
# A new volume takes the owner of the folder that it covers.
RUN install -d -o 10001 -g 10001 /data /secrets /run/kvstore
ENV PATH=/opt/kvstore/bin:$PATH
# The node refuses this address until it is given tokens and a certificate.
ENV KVSTORE_LISTEN=0.0.0.0:7400
ENV KVSTORE_TCP_PORT=7401
USER 10001:10001
EXPOSE 7400 7401
ENTRYPOINT ["kvstore-server"]
