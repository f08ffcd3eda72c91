# docker compose -f compose.yaml -f deploy/compose/cpu.yaml up
services:
  server:
    image: glm-offload:0.2.0-cpu
    build:
      target: cpu
    deploy: !reset null
