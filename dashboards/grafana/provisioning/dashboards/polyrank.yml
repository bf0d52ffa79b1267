apiVersion: 1
providers:
  - name: Polyrank
    folder: Polyrank
    type: file
    options:
      path: /etc/grafana/boards
