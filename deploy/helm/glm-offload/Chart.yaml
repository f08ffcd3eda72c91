apiVersion: v2
name: glm-offload
description: Serves the dense and expert MLP layers of a GLM checkpoint over gRPC
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
