# The namespace into which the mirror job copies source.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
