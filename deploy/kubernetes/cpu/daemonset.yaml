apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvd
  namespace: kvd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvd
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # One daemon at a time can hold a node's socket and pool.
      maxSurge: 0
      maxUnavailable: 1
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvd
    spec:
      priorityClassName: kvd
      automountServiceAccountToken: false
      # A Service named kvd would otherwise set KVD_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsUser: 9477
        runAsGroup: 9477
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes host directories for root, and fsGroup does not apply to them.
        - name: directories
          image: kvd
          command: [sh, -c, "chown 9477:9477 /run/kvd /pool && chmod 0750 /run/kvd /pool"]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          volumeMounts:
            - { name: socket, mountPath: /run/kvd }
            - { name: pool, mountPath: /pool }
      containers:
        - name: kvd
          image: kvd
          args: [serve]
          env:
            - { name: KVD_POOL_SIZE, value: 16GiB }
            - { name: KVD_POOL_FILE, value: /pool/kvd.pool }
            # After a rollback, start empty. Otherwise each node needs a visit.
            - { name: KVD_DISCARD_UNFIT_POOL, value: "true" }
          ports:
            - { name: metrics, containerPort: 9477 }
          resources:
            # The pool counts as the container's memory.
            requests: { cpu: "4", memory: 20Gi }
            limits: { memory: 20Gi }
          # Ten minutes: a first start touches every page of the pool.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/kvd }
            - { name: pool, mountPath: /pool }
            - { name: cache, mountPath: /var/cache/kvd }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: socket
          hostPath: { path: /run/kvd, type: DirectoryOrCreate }
        # On the node's tmpfs, so that the cache outlives the pod.
        - name: pool
          hostPath: { path: /dev/shm/kvd, type: DirectoryOrCreate }
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
