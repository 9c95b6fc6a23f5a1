# Work for the mirror job, to be given to stepdown-drill --churn.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  labels:
    mirror.example.com/source: "true"
  annotations:
    mirror.example.com/to: shop
data:
  version: "{n}"
