# Not system-node-critical, which GKE admits only in a namespace that has a quota for it.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: kvd
description: A node's engines share its kvd, so it is scheduled before them and evicted after them.
value: 1000000
# Engines work without a cache, so none is stopped to make room for one.
preemptionPolicy: Never
