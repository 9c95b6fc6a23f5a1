apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: demo-operator
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: demo-operator
  # The rules select on this value, which a prefix on the Service's name would change.
  jobLabel: app.kubernetes.io/name
  endpoints:
    - port: metrics
      scheme: https
      # OpenShift's user-workload monitoring rejects a ServiceMonitor that names
      # any file: bearerTokenFile, caFile, certFile or keyFile.
      authorization:
        credentials:
          name: demo-operator-scraper
          key: token
      # The base's certificate is self-signed. With --metrics-cert-path, give
      # ca and serverName instead.
      tlsConfig:
        insecureSkipVerify: true
