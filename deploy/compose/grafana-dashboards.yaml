apiVersion: 1
providers:
  - name: glm-offload
    type: file
    options:
      path: /etc/grafana/glm-offload
