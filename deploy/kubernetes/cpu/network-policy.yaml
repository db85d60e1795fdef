# Whoever reaches a data port can read and write the daemon's memory, so only kvd's pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvd
  namespace: kvd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kvd
  policyTypes: [Ingress]
  ingress:
    # Any port: without KVD_PEER_DATA_PORTS, the kernel chooses them.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvd
    # Scrapes, from anywhere. Add a `from` to admit only your Prometheus.
    - ports:
        - { protocol: TCP, port: 9477 }
