apiVersion: v2
name: kvstore
description: KV-cache storage for LLM inference, in RAM and on striped NVMe
version: 0.2.0
kubeVersion: ">=1.25.0-0"
