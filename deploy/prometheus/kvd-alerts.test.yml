# promtool test rules kvd-alerts.test.yml
# Each alert is quiet at first, then fires for the node "bad" and for no other. A value is a minute.
rule_files:
  - kvd-alerts.yml
tests:
  - interval: 1m
    input_series:
      - series: up{instance="bad",job="kvd"}
        values: 1 0x9
      - series: up{instance="good",job="kvd"}
        values: 1 0 1x8
      - series: up{instance="good",job="other"}
        values: 0x10
    alert_rule_test:
      - { alertname: KvdDown, eval_time: 2m }
      - alertname: KvdDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { instance: bad, job: kvd, severity: critical }
            exp_annotations:
              summary: kvd on bad does not answer

  - interval: 1m
    input_series:
      - series: up{instance="bad",job="kvd"}
        values: 1x20
      - series: kvd_healthy{instance="bad",job="kvd"}
        values: _x8 0x11
      - series: up{instance="good",job="kvd"}
        values: 1x20
      - series: kvd_healthy{instance="good",job="kvd"}
        values: _x8 1x11
    alert_rule_test:
      - { alertname: KvdUnhealthy, eval_time: 9m }
      - alertname: KvdUnhealthy
        eval_time: 11m
        exp_alerts:
          - exp_labels: { instance: bad, job: kvd, severity: critical }
            exp_annotations:
              summary: kvd on bad answers scrapes, but not workers

  - interval: 1m
    input_series:
      - series: process_start_time_seconds{instance="bad",job="kvd"}
        values: 1 2 3 4x9
      - series: process_start_time_seconds{instance="good",job="kvd"}
        values: 1 2x11
    alert_rule_test:
      - { alertname: KvdRestarting, eval_time: 2m }
      - alertname: KvdRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: bad, job: kvd, severity: warning }
            exp_annotations:
              summary: kvd on bad started 3 times in 30 minutes

  - interval: 1m
    input_series:
      - series: kvd_failures_total{instance="bad",op="get",cause="internal"}
        values: 0x2 1x9
      - series: kvd_failures_total{instance="good",op="get",cause="miss"}
        values: 0+9x12
      - series: kvd_failures_total{instance="good",op="get",cause="internal"}
        values: 5x3 0x8
    alert_rule_test:
      - { alertname: KvdInternalErrors, eval_time: 2m }
      - alertname: KvdInternalErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad failed requests through a fault of its own

  - interval: 1m
    input_series:
      - series: kvd_loop_lag_seconds_bucket{instance="bad",le="0.1"}
        values: 0+200x20
      - series: kvd_loop_lag_seconds_bucket{instance="bad",le="+Inf"}
        values: 0+240x20
      - series: kvd_loop_lag_seconds_bucket{instance="bad",le="1.0"}
        values: 0+240x20
      - series: kvd_loop_lag_seconds_bucket{instance="good",le="0.1"}
        values: 0+239x20
      - series: kvd_loop_lag_seconds_bucket{instance="good",le="1.0"}
        values: 0+240x20
      - series: kvd_loop_lag_seconds_bucket{instance="good",le="+Inf"}
        values: 0+240x20
    alert_rule_test:
      - { alertname: KvdLoopLagging, eval_time: 9m }
      - alertname: KvdLoopLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: requests to kvd on bad wait over 100 ms for its event loop

  - interval: 1m
    input_series:
      - series: kvd_failures_total{instance="bad",op="put",cause="pool_full"}
        values: 0+1x20
      - series: kvd_failures_total{instance="good",op="put",cause="pool_full"}
        values: 0x12 50x7
    alert_rule_test:
      - { alertname: KvdPoolFull, eval_time: 9m }
      - alertname: KvdPoolFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad refuses blocks for lack of room

  - interval: 1m
    input_series:
      - series: kvd_leased_bytes{instance="bad"}
        values: 95x9
      - series: kvd_lease_limit_bytes{instance="bad"}
        values: 100x9
      - series: kvd_leased_bytes{instance="good"}
        values: 85x9
      - series: kvd_lease_limit_bytes{instance="good"}
        values: 100x9
    alert_rule_test:
      - { alertname: KvdLeasesNearLimit, eval_time: 4m }
      - alertname: KvdLeasesNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: leases on bad are at 95% of their limit

  - interval: 1m
    input_series:
      - series: kvd_pool_state_bytes{instance="bad",state="quarantined"}
        values: 2097152x20
      - series: kvd_pool_state_bytes{instance="good",state="quarantined"}
        values: 9x4 0 9x14
      - series: kvd_pool_state_bytes{instance="good",state="stored"}
        values: 9x20
    alert_rule_test:
      - { alertname: KvdQuarantineNotDraining, eval_time: 9m }
      - alertname: KvdQuarantineNotDraining
        eval_time: 11m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad keeps 2MiB in quarantine

  - interval: 1m
    input_series:
      - series: kvd_failures_total{instance="bad",op="pull",cause="pull_failed"}
        values: 0+6x20
      - series: kvd_failures_total{instance="good",op="pull",cause="pull_failed"}
        values: 0+1x20
    alert_rule_test:
      - { alertname: KvdPullsFailing, eval_time: 9m }
      - alertname: KvdPullsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad keeps failing to pull from other nodes

  - interval: 1m
    input_series:
      - series: kvd_directory_up{instance="bad"}
        values: 0x9
      - series: kvd_directory_up{instance="good"}
        values: 0x3 1x5
    alert_rule_test:
      - { alertname: KvdDirectoryDown, eval_time: 4m }
      - alertname: KvdDirectoryDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad cannot reach the directory

  - interval: 1m
    input_series:
      - series: kvd_cuda_fallback_workers{instance="bad"}
        values: 2x9
      - series: kvd_cuda_fallback_workers{instance="good"}
        values: 0x9
    alert_rule_test:
      - { alertname: KvdCudaFallback, eval_time: 4m }
      - alertname: KvdCudaFallback
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: GPU workers on bad are staged, since CUDA IPC failed

  - interval: 1m
    input_series:
      - series: kvd_evicted_age_seconds_bucket{instance="bad",le="60.0"}
        values: 0+99x40
      - series: kvd_evicted_age_seconds_bucket{instance="bad",le="600.0"}
        values: 0+100x40
      - series: kvd_evicted_age_seconds_bucket{instance="bad",le="+Inf"}
        values: 0+100x40
      - series: kvd_evicted_age_seconds_bucket{instance="good",le="60.0"}
        values: 0+60x40
      - series: kvd_evicted_age_seconds_bucket{instance="good",le="600.0"}
        values: 0+100x40
      - series: kvd_evicted_age_seconds_bucket{instance="good",le="+Inf"}
        values: 0+100x40
    alert_rule_test:
      - { alertname: KvdEvictingYoungBlocks, eval_time: 29m }
      - alertname: KvdEvictingYoungBlocks
        eval_time: 35m
        exp_alerts:
          - exp_labels: { instance: bad, severity: info }
            exp_annotations:
              summary: kvd on bad evicts blocks within a minute of their last use

  - interval: 1m
    input_series:
      - series: kvd_hit_tokens_total{instance="bad",tier="pool"}
        values: 0+400x130
      - series: kvd_hit_tokens_total{instance="bad",tier="disk"}
        values: 0+200x130
      - series: kvd_missed_tokens_total{instance="bad",cause="never_stored"}
        values: 0+50000x130
      - series: kvd_missed_tokens_total{instance="bad",cause="evicted"}
        values: 0+9400x130
      # Neither of these makes up for it.
      - series: kvd_handoff_tokens_total{instance="bad"}
        values: 0+90000x130
      - series: kvd_lookup_tokens_total{instance="bad",result="hit"}
        values: 0+90000x130
      - series: kvd_hit_tokens_total{instance="good",tier="peer"}
        values: 0+6000x130
      - series: kvd_missed_tokens_total{instance="good",cause="evicted"}
        values: 0+54000x130
      - series: kvd_hit_tokens_total{instance="good",tenant="chat",tier="pool"}
        values: 0+0x130
      - series: kvd_missed_tokens_total{instance="good",tenant="chat",cause="evicted"}
        values: 0+9000x130
      - series: kvd_hit_tokens_total{instance="decode",tier="pool"}
        values: 0+0x130
      - series: kvd_missed_tokens_total{instance="decode",cause="failed"}
        values: 0+60x130
      - series: kvd_handoff_tokens_total{instance="decode"}
        values: 0+90000x130
      - series: kvd_hit_tokens_total{instance="idle",tier="pool"}
        values: 0+0x130
      - series: kvd_missed_tokens_total{instance="idle",cause="evicted"}
        values: 0+60x130
    alert_rule_test:
      - { alertname: KvdFewHits, eval_time: 59m }
      - alertname: KvdFewHits
        eval_time: 125m
        exp_alerts:
          - exp_labels: { instance: bad, severity: info }
            exp_annotations:
              summary: kvd on bad has 1% of the tokens that engines lack
          - exp_labels: { instance: good, tenant: chat, severity: info }
            exp_annotations:
              summary: kvd on good has 0% of the tokens that engines of chat lack

  - interval: 1m
    input_series:
      - series: vllm:kvd_daemon_up{instance="bad"}
        values: 1x9 0x10
      - series: sglang:kvd_daemon_up{instance="worse"}
        values: 1x9 0x10
      - series: vllm:kvd_daemon_up{instance="restarted"}
        values: 1x12 0 1x6
    alert_rule_test:
      - { alertname: KvdDaemonAway, eval_time: 11m }
      - alertname: KvdDaemonAway
        eval_time: 13m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: the engine on bad gets no answer from kvd
          - exp_labels: { instance: worse, severity: critical }
            exp_annotations:
              summary: the engine on worse gets no answer from kvd

  - interval: 1m
    input_series:
      - series: vllm:kvd_mismatched_blocks_total{instance="bad"}
        values: 0x69 4x200
      - series: vllm:kvd_mismatched_blocks_total{instance="new"}
        values: _x70 4x200
      - series: vllm:kvd_mismatched_blocks_total{instance="good"}
        values: 0x270
    alert_rule_test:
      - { alertname: KvdWrongBlocks, eval_time: 69m }
      - alertname: KvdWrongBlocks
        eval_time: 71m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: the engine on bad found stored KV that differs from its own
          - exp_labels: { instance: new, severity: critical }
            exp_annotations:
              summary: the engine on new found stored KV that differs from its own
      - { alertname: KvdWrongBlocks, eval_time: 135m }

  - interval: 1m
    input_series:
      - series: kvd_disk_drive_up{instance="bad",drive="/dead"}
        values: 1x9 0x10
      - series: kvd_disk_faults_total{instance="bad",drive="/dead"}
        values: 0x9 1x10
      - series: kvd_disk_drive_up{instance="bad",drive="/flapping"}
        values: 1x20
      - series: kvd_disk_faults_total{instance="bad",drive="/flapping"}
        values: 0x9 1 2 3 4x7
      - series: kvd_disk_drive_up{instance="good",drive="/recovered"}
        values: 1x9 0 1x9
      - series: kvd_disk_faults_total{instance="good",drive="/recovered"}
        values: 0x9 1x10
    alert_rule_test:
      - { alertname: KvdDriveFailed, eval_time: 11m }
      - alertname: KvdDriveFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: { instance: bad, drive: /dead, severity: warning }
            exp_annotations:
              summary: kvd on bad cannot rely on the drive at /dead
          - exp_labels: { instance: bad, drive: /flapping, severity: warning }
            exp_annotations:
              summary: kvd on bad cannot rely on the drive at /flapping

  - interval: 1m
    input_series:
      - series: kvd_disk_corrupt_blocks_total{instance="bad"}
        values: 0x69 4x200
      - series: kvd_disk_corrupt_blocks_total{instance="new"}
        values: _x70 4x200
      - series: kvd_disk_corrupt_blocks_total{instance="good"}
        values: 0x270
    alert_rule_test:
      - { alertname: KvdDiskCorruption, eval_time: 69m }
      - alertname: KvdDiskCorruption
        eval_time: 71m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: kvd on bad found damaged blocks on its disk
          - exp_labels: { instance: new, severity: warning }
            exp_annotations:
              summary: kvd on new found damaged blocks on its disk
      - { alertname: KvdDiskCorruption, eval_time: 135m }
