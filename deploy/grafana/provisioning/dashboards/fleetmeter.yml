apiVersion: 1
providers:
  - name: Fleetmeter
    type: file
    options:
      path: /etc/grafana/dashboards
