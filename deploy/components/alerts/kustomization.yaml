# Needs the Prometheus Operator's custom resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rules.yaml
  - scraper.yaml
  - servicemonitor.yaml
configurations:
  - kustomizeconfig.yaml
