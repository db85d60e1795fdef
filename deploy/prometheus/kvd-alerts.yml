# Engines recompute what kvd cannot give them, so most of these mean slower answers, not wrong or
# missing ones. docs/operations.md says what to do about each.
groups:
  - name: kvd
    rules:
      - alert: KvdDown
        expr: up{job="kvd"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "kvd on {{ $labels.instance }} does not answer"

      - alert: KvdUnhealthy
        # A daemon that is starting has no kvd_healthy yet.
        expr: up{job="kvd"} == 1 unless kvd_healthy == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "kvd on {{ $labels.instance }} answers scrapes, but not workers"

      - alert: KvdRestarting
        expr: changes(process_start_time_seconds{job="kvd"}[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} started {{ $value }} times in 30 minutes"

      - alert: KvdInternalErrors
        expr: sum without (op, cause) (increase(kvd_failures_total{cause="internal"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} failed requests through a fault of its own"

      - alert: KvdLoopLagging
        expr: histogram_quantile(0.99, rate(kvd_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "requests to kvd on {{ $labels.instance }} wait over 100 ms for its event loop"

      - alert: KvdPoolFull
        expr: sum without (op, cause) (rate(kvd_failures_total{cause="pool_full"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} refuses blocks for lack of room"

      - alert: KvdLeasesNearLimit
        expr: kvd_leased_bytes / kvd_lease_limit_bytes > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "leases on {{ $labels.instance }} are at {{ $value | humanizePercentage }} of their limit"

      - alert: KvdQuarantineNotDraining
        expr: sum without (state) (kvd_pool_state_bytes{state="quarantined"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps {{ $value | humanize1024 }}B in quarantine"

      - alert: KvdPullsFailing
        expr: sum without (op, cause) (rate(kvd_failures_total{cause="pull_failed"}[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps failing to pull from other nodes"

      - alert: KvdDirectoryDown
        expr: kvd_directory_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} cannot reach the directory"

      - alert: KvdDriveFailed
        # The second part catches a drive that keeps coming back.
        expr: kvd_disk_drive_up == 0 or increase(kvd_disk_faults_total[30m]) >= 3
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} cannot rely on the drive at {{ $labels.drive }}"

      - alert: KvdDiskCorruption
        # A daemon may count damage as it starts, before the first scrape.
        expr: |
          increase(kvd_disk_corrupt_blocks_total[1h]) > 0
            or (kvd_disk_corrupt_blocks_total > 0 unless kvd_disk_corrupt_blocks_total offset 1h)
        labels: { severity: warning }
        annotations:
          summary: "kvd on {{ $labels.instance }} found damaged blocks on its disk"

      - alert: KvdCudaFallback
        expr: kvd_cuda_fallback_workers > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "GPU workers on {{ $labels.instance }} are staged, since CUDA IPC failed"

      - alert: KvdEvictingYoungBlocks
        expr: histogram_quantile(0.9, rate(kvd_evicted_age_seconds_bucket[15m])) < 60
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "kvd on {{ $labels.instance }} evicts blocks within a minute of their last use"

      - alert: KvdFewHits
        # An idle node is not at fault, hence the floor of 100 tokens a second. Hand-offs, and what
        # an engine's own cache has served, count on neither side.
        expr: |
          sum without (tier) (rate(kvd_hit_tokens_total[1h])) / (
            sum without (tier) (rate(kvd_hit_tokens_total[1h]))
              + sum without (cause) (rate(kvd_missed_tokens_total[1h])) > 100
          ) < 0.05
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "kvd on {{ $labels.instance }} has {{ $value | humanizePercentage }} of the tokens that engines{{ with $labels.tenant }} of {{ . }}{{ end }} lack"

      - alert: KvdDaemonAway
        # From the engines' /metrics. It also sees a healthy daemon that the engine cannot reach.
        expr: vllm:kvd_daemon_up == 0 or sglang:kvd_daemon_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "the engine on {{ $labels.instance }} gets no answer from kvd"

      - alert: KvdWrongBlocks
        # From the engines' /metrics. The second part catches a mismatch before the first scrape.
        expr: |
          increase(vllm:kvd_mismatched_blocks_total[1h]) > 0
            or (vllm:kvd_mismatched_blocks_total > 0 unless vllm:kvd_mismatched_blocks_total offset 1h)
        labels: { severity: critical }
        annotations:
          summary: "the engine on {{ $labels.instance }} found stored KV that differs from its own"
