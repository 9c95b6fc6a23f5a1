# A drain evicts one replica at a time, so a replica with warm caches is always
# there to lead. On a cluster with one node, the second eviction waits until the
# node is uncordoned: use `kubectl drain --disable-eviction` there.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: demo-operator
spec:
  # Unlike minAvailable, this does not block drains if you scale to one replica.
  maxUnavailable: 1
  # A replica in a crash loop must not block a drain either.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: demo-operator
