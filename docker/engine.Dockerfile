# Adds the client to a stock engine image. Build the llm-kvstore image first.
# docker build --tag my-engine --build-arg ENGINE=vllm/vllm-openai:v0.32.0 - < docker/engine.Dockerfile

ARG ENGINE=vllm/vllm-openai:v0.32.0
FROM $ENGINE
COPY --from=llm-kvstore /opt/kvstore/dist /opt/kvstore-dist
RUN python3 -m pip install --no-cache-dir /opt/kvstore-dist/*.whl
