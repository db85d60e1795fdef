# For each further drive, add a volume, its two mounts, and its folder to both lists.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvd
  namespace: kvd
spec:
  template:
    spec:
      # The flush, and then the daemon's own 30 seconds.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: drives
          image: kvd
          # A drive that is read-only must not keep the daemon from starting.
          command: [sh, -c, "chown 9477:9477 /disk0 || true"]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: disk0, mountPath: /disk0 }
      containers:
        - name: kvd
          env:
            - { name: KVD_DISK_PATH, value: /disk0 }
            - { name: KVD_DISK_SIZE, value: 2TiB }
          lifecycle:
            preStop:
              exec: { command: [kvd, flush, --timeout, 20s] }
          volumeMounts:
            - { name: disk0, mountPath: /disk0 }
      volumes:
        # Not DirectoryOrCreate: with the drive unmounted, that would fill the node's root.
        - name: disk0
          hostPath: { path: /nvme0/kvd, type: Directory }
