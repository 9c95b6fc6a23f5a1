# Grafana's dashboard sidecar loads ConfigMaps with this label. Without the
# sidecar, import dashboard.json by hand.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: demo-operator-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
