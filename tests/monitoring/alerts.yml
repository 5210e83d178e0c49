# For `promtool test rules`. Each alert is shown silent, and then firing for the right series alone.
rule_files: [../../docker/prometheus/alerts.yml]

tests:
  - name: "KvstoreDown: a recovering node does not count as serving"
    interval: 1m
    input_series:
      - series: up{job="kvstore", instance="a:1"}
        values: 0x30
      - series: up{job="kvstore", instance="b:1"}
        values: 1x30
      - series: kvstore_state{job="kvstore", instance="b:1", state="serving"}
        values: 1x10 0x20
      - series: kvstore_state{job="kvstore", instance="b:1", state="recovering"}
        values: 0x10 1x20
    alert_rule_test:
      - {alertname: KvstoreDown, eval_time: 10m}
      - alertname: KvstoreDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvstore}
            exp_annotations: {summary: "No node is serving, so engines recompute every prompt."}

  - name: "KvstoreDown: every pod has gone, and its series with it"
    interval: 1m
    input_series:
      - series: up{job="kvstore", instance="a:1"}
        values: 1x10 stale
      - series: kvstore_state{job="kvstore", instance="a:1", state="serving"}
        values: 1x10 stale
    alert_rule_test:
      - {alertname: KvstoreDown, eval_time: 10m}
      - alertname: KvstoreDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvstore}
            exp_annotations: {summary: "No node is serving, so engines recompute every prompt."}

  - name: "KvstoreNodeDown: a quick restart and another job are no matter"
    interval: 1m
    input_series:
      - series: up{job="kvstore", instance="a:1"}
        values: 1 0 1 1 0x10
      - series: up{job="other", instance="b:1"}
        values: 0x15
    alert_rule_test:
      - {alertname: KvstoreNodeDown, eval_time: 3m}
      - alertname: KvstoreNodeDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", job: kvstore}
            exp_annotations: {summary: "a:1 does not answer."}

  - name: "KvstoreNodeRestarting: one upgrade is no crash loop"
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="kvstore", instance="a:1"}
        values: 1 2x9 3 4x5
    alert_rule_test:
      - {alertname: KvstoreNodeRestarting, eval_time: 10m}
      - alertname: KvstoreNodeRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", job: kvstore}
            exp_annotations: {summary: "a:1 has restarted 3 times in 30 minutes."}

  - name: "KvstoreNodeNotReady: a drain that was forgotten"
    interval: 1m
    input_series:
      - series: kvstore_state{instance="a:1", state="draining"}
        values: 1x40
      - series: kvstore_state{instance="b:1", state="serving"}
        values: 1x40
    alert_rule_test:
      - {alertname: KvstoreNodeNotReady, eval_time: 20m}
      - alertname: KvstoreNodeNotReady
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", state: draining}
            exp_annotations: {summary: "a:1 has been draining for 30 minutes."}

  - name: "KvstoreNodeSlow: lookups count, and long reads do not"
    interval: 1m
    input_series:
      - series: kvstore_call_seconds_bucket{instance="a:1", lane="tcp", method="Match", le="0.025"}
        values: 0+900x20
      - series: kvstore_call_seconds_bucket{instance="a:1", lane="tcp", method="Match", le="0.05"}
        values: 0+1000x20
      - series: kvstore_call_seconds_bucket{instance="a:1", lane="tcp", method="Match", le="+Inf"}
        values: 0+1000x20
      - series: kvstore_call_seconds_bucket{instance="b:1", lane="tcp", method="Get", le="0.025"}
        values: 0+900x20
      - series: kvstore_call_seconds_bucket{instance="b:1", lane="tcp", method="Get", le="0.05"}
        values: 0+1000x20
      - series: kvstore_call_seconds_bucket{instance="b:1", lane="tcp", method="Get", le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - {alertname: KvstoreNodeSlow, eval_time: 5m}
      - alertname: KvstoreNodeSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "a:1 takes over 25 ms for the slowest 1% of its lookups."}

  - name: "KvstoreClientsTurnedAway: one burst is no matter"
    interval: 1m
    input_series:
      - series: kvstore_turned_away_total{instance="a:1", lane="grpc", reason="token"}
        values: 0+10x20
      - series: kvstore_turned_away_total{instance="a:1", lane="tcp", reason="limit"}
        values: 0 100x20
    alert_rule_test:
      - {alertname: KvstoreClientsTurnedAway, eval_time: 5m}
      - alertname: KvstoreClientsTurnedAway
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", reason: token}
            exp_annotations: {summary: "a:1 keeps turning clients away: token."}

  - name: "KvstoreDriveFailed: at once"
    interval: 1m
    input_series:
      - series: kvstore_drive_state{instance="a:1", drive="/d", state="failed"}
        values: 0x5 1x5
      - series: kvstore_drive_state{instance="a:1", drive="/d", state="ok"}
        values: 1x5 0x5
    alert_rule_test:
      - {alertname: KvstoreDriveFailed, eval_time: 5m}
      - alertname: KvstoreDriveFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", drive: /d, state: failed}
            exp_annotations: {summary: "/d on a:1 is out of use."}

  - name: "KvstoreNoWorkingDrive: the store is not down"
    interval: 1m
    input_series:
      - series: up{job="kvstore", instance="a:1"}
        values: 1x10
      - series: kvstore_state{job="kvstore", instance="a:1", state="degraded"}
        values: 1x10
    alert_rule_test:
      - {alertname: KvstoreDown, eval_time: 8m}
      - alertname: KvstoreNoWorkingDrive
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", job: kvstore, state: degraded}
            exp_annotations: {summary: "a:1 has no working drive, and serves from RAM alone."}

  - name: "KvstoreShardRestarting: two deaths are no crash loop, and tenants share one alert"
    interval: 1m
    input_series:
      - series: kvstore_shard_restarts_total{instance="a:1", tenant="x"}
        values: 0x30 1x4 2x4 3x5
      - series: kvstore_shard_restarts_total{instance="a:1", tenant="y"}
        values: 0x30 1x4 2x4 3x5
      - series: kvstore_shard_restarts_total{instance="b:1", tenant="x"}
        values: 7x50
    alert_rule_test:
      - {alertname: KvstoreShardRestarting, eval_time: 39m}
      - alertname: KvstoreShardRestarting
        eval_time: 42m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "The shards of a:1 keep dying."}

  - name: "KvstoreShardAway: not for a quick restart, and no drive is blamed"
    interval: 1m
    input_series:
      - series: kvstore_shards_away{instance="a:1", tenant="x"}
        values: 0 1 0 1x10 0x5
      - series: kvstore_state{instance="a:1", state="degraded"}
        values: 0 1 0 1x10 0x5
      - series: kvstore_drive_state{instance="a:1", tenant="x", drive="/d", state="failed"}
        values: 0 1 0 1x16
    alert_rule_test:
      - {alertname: KvstoreShardAway, eval_time: 6m}
      - alertname: KvstoreShardAway
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "a:1 lacks 1 of its shards, so most prefixes miss."}
      - {alertname: KvstoreNoWorkingDrive, eval_time: 10m}
      - {alertname: KvstoreDriveFailed, eval_time: 10m}
      - alertname: KvstoreDriveFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", tenant: x, drive: /d, state: failed}
            exp_annotations: {summary: "/d on a:1 is out of use."}

  - name: "KvstoreDriveReturned: not while it is out"
    interval: 1m
    input_series:
      - series: kvstore_drive_failures_total{instance="a:1", drive="/d"}
        values: 0x4 1x10
      - series: kvstore_drive_state{instance="a:1", drive="/d", state="failed"}
        values: 0x4 1x2 0x7
    alert_rule_test:
      - {alertname: KvstoreDriveReturned, eval_time: 6m}
      - alertname: KvstoreDriveReturned
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", drive: /d}
            exp_annotations: {summary: "/d on a:1 failed, and has come back."}

  - name: "KvstoreDriveStalling: one stall is no matter"
    interval: 1m
    input_series:
      - series: kvstore_drive_state{instance="a:1", drive="/d", state="stalled"}
        values: 0x10 1 0x10 1 0 1 0 1 0 1 0 1 0 1 0 1
    alert_rule_test:
      - {alertname: KvstoreDriveStalling, eval_time: 20m}
      - alertname: KvstoreDriveStalling
        eval_time: 34m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", drive: /d, state: stalled}
            exp_annotations: {summary: "/d on a:1 often takes over 1 s to answer."}

  - name: "KvstoreDriveErrors: not for a drive that has failed"
    interval: 1m
    input_series:
      - series: kvstore_drive_errors_total{instance="a:1", drive="/d"}
        values: 0x5 1x5
      - series: kvstore_drive_errors_total{instance="b:1", drive="/d"}
        values: 0x5 8x5
      - series: kvstore_drive_state{instance="b:1", drive="/d", state="failed"}
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: KvstoreDriveErrors, eval_time: 5m}
      - alertname: KvstoreDriveErrors
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", drive: /d}
            exp_annotations: {summary: "/d on a:1 has failed reads or writes."}

  - name: "KvstoreDriveWearing: not for a drive with a budget"
    interval: 1m
    input_series:
      - series: kvstore_drive_written_bytes_total{instance="a:1", drive="/d"}
        values: 0+10x200
      - series: kvstore_drive_size_bytes{instance="a:1", drive="/d"}
        values: 300x200
      - series: kvstore_drive_write_budget_bytes{instance="a:1", drive="/d"}
        values: 0x200
      - series: kvstore_drive_written_bytes_total{instance="b:1", drive="/d"}
        values: 0+10x200
      - series: kvstore_drive_size_bytes{instance="b:1", drive="/d"}
        values: 300x200
      - series: kvstore_drive_write_budget_bytes{instance="b:1", drive="/d"}
        values: 5000x200
    alert_rule_test:
      - {alertname: KvstoreDriveWearing, eval_time: 80m}
      - alertname: KvstoreDriveWearing
        eval_time: 180m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", drive: /d}
            exp_annotations: {summary: "/d on a:1 is overwritten more than 3 times a day."}

  - name: "KvstoreWriteBudgetSpent: not for a drive with no budget"
    interval: 1m
    input_series:
      - series: kvstore_drive_written_today_bytes{instance="a:1", drive="/d"}
        values: 0+10x10
      - series: kvstore_drive_write_budget_bytes{instance="a:1", drive="/d"}
        values: 100x10
      - series: kvstore_drive_written_today_bytes{instance="b:1", drive="/d"}
        values: 0+10x10
      - series: kvstore_drive_write_budget_bytes{instance="b:1", drive="/d"}
        values: 0x10
    alert_rule_test:
      - {alertname: KvstoreWriteBudgetSpent, eval_time: 9m}
      - alertname: KvstoreWriteBudgetSpent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: info, instance: "a:1", drive: /d}
            exp_annotations: {summary: "/d on a:1 has used up today's writes."}

  - name: "KvstoreChecksumFailures: from the first, and not for a restart"
    interval: 1m
    input_series:
      - series: kvstore_corrupt_blocks_total{instance="a:1"}
        values: 0x5 1x5
      - series: kvstore_corrupt_blocks_total{instance="b:1"}
        values: 3x2 0x8
    alert_rule_test:
      - {alertname: KvstoreChecksumFailures, eval_time: 5m}
      - alertname: KvstoreChecksumFailures
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "Blocks on a:1 failed their checksums, and were dropped."}

  - name: "KvstorePutsRefused: a few among many are no matter"
    interval: 1m
    input_series:
      - series: kvstore_refused_blocks_total{instance="a:1", reason="no_headroom"}
        values: 0+100x25
      - series: kvstore_refused_blocks_total{instance="a:1", reason="no_room"}
        values: 0+10x25
      - series: kvstore_stored_blocks_total{instance="a:1"}
        values: 0+1000x25
    alert_rule_test:
      - {alertname: KvstorePutsRefused, eval_time: 10m}
      - alertname: KvstorePutsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", reason: no_headroom}
            exp_annotations: {summary: "a:1 is refusing blocks: no_headroom."}

  - name: "KvstoreReadsCut: a few among many are no matter"
    interval: 1m
    input_series:
      - series: kvstore_refused_blocks_total{instance="a:1", reason="deadline"}
        values: 0+100x20
      - series: kvstore_hits_total{instance="a:1", tier="ram"}
        values: 0+500x20
      - series: kvstore_hits_total{instance="a:1", tier="flash"}
        values: 0+500x20
      - series: kvstore_refused_blocks_total{instance="b:1", reason="deadline"}
        values: 0+40x20
      - series: kvstore_hits_total{instance="b:1", tier="ram"}
        values: 0+500x20
      - series: kvstore_hits_total{instance="b:1", tier="flash"}
        values: 0+500x20
    alert_rule_test:
      - {alertname: KvstoreReadsCut, eval_time: 5m}
      - alertname: KvstoreReadsCut
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1"}
            exp_annotations: {summary: "a:1 holds blocks that it cannot deliver in time."}

  - name: "KvstoreIndexFull: not when the space is full too"
    interval: 1m
    input_series:
      - series: kvstore_blocks{instance="a:1"}
        values: 100x40
      - series: kvstore_max_blocks{instance="a:1"}
        values: 100x40
      - series: kvstore_used_bytes{instance="a:1", tier="flash"}
        values: 300x40
      - series: kvstore_size_bytes{instance="a:1", tier="flash"}
        values: 1000x40
      - series: kvstore_blocks{instance="b:1"}
        values: 100x40
      - series: kvstore_max_blocks{instance="b:1"}
        values: 100x40
      - series: kvstore_used_bytes{instance="b:1", tier="flash"}
        values: 950x40
      - series: kvstore_size_bytes{instance="b:1", tier="flash"}
        values: 1000x40
    alert_rule_test:
      - {alertname: KvstoreIndexFull, eval_time: 20m}
      - alertname: KvstoreIndexFull
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, instance: "a:1"}
            exp_annotations: {summary: "a:1 has free space that its index cannot use."}

  - name: "KvstoreHitRateFell: not for a tenant that has gone idle"
    interval: 1m
    input_series:
      - series: kvstore_matched_blocks_total{tenant="busy"}
        values: 0+800x300 240000+100x100
      - series: kvstore_unmatched_blocks_total{tenant="busy"}
        values: 0+200x300 60000+900x100
      - series: kvstore_matched_blocks_total{tenant="idle"}
        values: 0+800x300 240000x100
      - series: kvstore_unmatched_blocks_total{tenant="idle"}
        values: 0+200x300 60000+1x100
    alert_rule_test:
      - {alertname: KvstoreHitRateFell, eval_time: 300m}
      - alertname: KvstoreHitRateFell
        eval_time: 380m
        exp_alerts:
          - exp_labels: {severity: info, tenant: busy}
            exp_annotations: {summary: "Lookups find less than half of what they usually do."}

  - name: "KvstoreClientFailing: refusals have an alert of their own"
    interval: 1m
    input_series:
      - series: kvstore_client_problems_total{instance="a:1", kind="timeouts"}
        values: 0+10x20
      - series: kvstore_client_problems_total{instance="a:1", kind="refused"}
        values: 0+10x20
    alert_rule_test:
      - {alertname: KvstoreClientFailing, eval_time: 5m}
      - alertname: KvstoreClientFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a:1", kind: timeouts}
            exp_annotations: {summary: "The engine at a:1 keeps missing through timeouts."}

  - name: "KvstoreMemberDown: b is no longer scraped at all, while c was drained"
    interval: 1m
    input_series:
      - series: kvstore_node_info{job="kvstore", instance="a:1", tenant="t", node_id="a", host_id="h"}
        values: 1x40
      - series: kvstore_node_info{job="kvstore", instance="b:1", tenant="t", node_id="b", host_id="h"}
        values: 1x15 stale
      - series: kvstore_node_info{job="kvstore", instance="c:1", tenant="t", node_id="c", host_id="h"}
        values: 1x2 stale
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="a", address="a:7400"}
        values: 1x40
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="b", address="b:7400"}
        values: 1x40
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="c", address="c:7400"}
        values: 1x2 stale
    alert_rule_test:
      - {alertname: KvstoreMemberDown, eval_time: 20m}
      - alertname: KvstoreMemberDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, node_id: b, address: "b:7400"}
            exp_annotations: {summary: "The member b, last at b:7400, is not serving."}

  - name: "KvstoreDuplicateNodeId: tenants and a move to a new address are no matter"
    interval: 1m
    input_series:
      - series: kvstore_node_info{job="kvstore", instance="a:1", tenant="t", node_id="a", host_id="h"}
        values: 1x40
      - series: kvstore_node_info{job="kvstore", instance="a:1", tenant="u", node_id="a", host_id="h"}
        values: 1x40
      - series: kvstore_node_info{job="kvstore", instance="b:1", tenant="t", node_id="b", host_id="h"}
        values: 1x3 stale
      - series: kvstore_node_info{job="kvstore", instance="c:1", tenant="t", node_id="b", host_id="h"}
        values: 1x40
      - series: kvstore_node_info{job="kvstore", instance="d:1", tenant="t", node_id="a", host_id="h"}
        values: _x15 1x25
    alert_rule_test:
      - {alertname: KvstoreDuplicateNodeId, eval_time: 20m}
      - alertname: KvstoreDuplicateNodeId
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, node_id: a}
            exp_annotations: {summary: "2 nodes have the id a, and clients use only one."}

  - name: "KvstoreTooFewHosts: two members share a host once the third has gone; d is another cluster's"
    interval: 1m
    input_series:
      - series: kvstore_replicas{job="kvstore", instance="a:1", tenant="t"}
        values: 2x90
      - series: kvstore_node_info{job="kvstore", instance="a:1", tenant="t", node_id="a", host_id="h"}
        values: 1x90
      - series: kvstore_node_info{job="kvstore", instance="b:1", tenant="t", node_id="b", host_id="h"}
        values: 1x90
      - series: kvstore_node_info{job="kvstore", instance="c:1", tenant="t", node_id="c", host_id="i"}
        values: 1x40 stale
      - series: kvstore_node_info{job="kvstore", instance="d:1", tenant="t", node_id="d", host_id="j"}
        values: 1x90
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="a", address="a:7400"}
        values: 1x90
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="b", address="b:7400"}
        values: 1x90
      - series: kvstore_member_info{job="kvstore", instance="a:1", tenant="t", node_id="c", address="c:7400"}
        values: 1x90
    alert_rule_test:
      - {alertname: KvstoreTooFewHosts, eval_time: 60m}
      - alertname: KvstoreTooFewHosts
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, tenant: t}
            exp_annotations: {summary: "There are too few hosts to keep 2 copies of a block apart."}

  - name: "KvstoreBlocksHidden: a node that is soon confirmed is no matter"
    interval: 1m
    input_series:
      - series: kvstore_unconfirmed_blocks{job="kvstore", instance="a:1", tenant="t"}
        values: 9x30
      - series: kvstore_unconfirmed_blocks{job="kvstore", instance="a:1", tenant="u"}
        values: 9x30
      - series: kvstore_unconfirmed_blocks{job="kvstore", instance="b:1", tenant="t"}
        values: 9x3 0x27
    alert_rule_test:
      - {alertname: KvstoreBlocksHidden, eval_time: 10m}
      - alertname: KvstoreBlocksHidden
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, instance: "a:1"}
            exp_annotations: {summary: "a:1 has hidden its blocks since it restarted."}

  - name: "KvstoreErasuresPending: once for each member, however many keep its hints"
    interval: 1m
    input_series:
      - series: kvstore_member_missed_erasures{job="kvstore", instance="a:1", tenant="t", node_id="c", address="c:7400"}
        values: 2x50
      - series: kvstore_member_missed_erasures{job="kvstore", instance="b:1", tenant="t", node_id="c", address="c:7400"}
        values: 2x50
      - series: kvstore_member_missed_erasures{job="kvstore", instance="a:1", tenant="t", node_id="b", address="b:7400"}
        values: 1x5 0x45
    alert_rule_test:
      - {alertname: KvstoreErasuresPending, eval_time: 20m}
      - alertname: KvstoreErasuresPending
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, node_id: c, address: "c:7400"}
            exp_annotations: {summary: "c:7400 may still have the bytes of blocks that were erased."}

  - name: "KvstoreBlocksShort: a few short blocks, or an old survey, are no matter"
    interval: 1m
    input_series:
      - {series: 'kvstore_cluster_blocks{job="kvstore", instance="a:1", tenant="many"}', values: 100x90}
      - {series: 'kvstore_cluster_short_blocks{job="kvstore", instance="a:1", tenant="many"}', values: 40x90}
      - {series: 'kvstore_survey_age_seconds{job="kvstore", instance="a:1", tenant="many"}', values: 30x90}
      - {series: 'kvstore_cluster_blocks{job="kvstore", instance="a:1", tenant="few"}', values: 100x90}
      - {series: 'kvstore_cluster_short_blocks{job="kvstore", instance="a:1", tenant="few"}', values: 5x90}
      - {series: 'kvstore_survey_age_seconds{job="kvstore", instance="a:1", tenant="few"}', values: 30x90}
      - {series: 'kvstore_cluster_blocks{job="kvstore", instance="a:1", tenant="old"}', values: 100x90}
      - {series: 'kvstore_cluster_short_blocks{job="kvstore", instance="a:1", tenant="old"}', values: 40x90}
      - {series: 'kvstore_survey_age_seconds{job="kvstore", instance="a:1", tenant="old"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: KvstoreBlocksShort, eval_time: 50m}
      - alertname: KvstoreBlocksShort
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvstore, tenant: many}
            exp_annotations: {summary: "40% of the cluster's blocks are short of copies."}

  - name: "KvstoreCopiesMissing: copies that are restored, or left only for a moment, are no matter"
    interval: 1m
    input_series:
      - series: kvstore_client_short_blocks_total{job="engine", instance="a:1", outcome="left"}
        values: 0+9x50
      - series: kvstore_client_short_blocks_total{job="engine", instance="b:1", outcome="left"}
        values: 0+9x5 45x45
      - series: kvstore_client_short_blocks_total{job="engine", instance="b:1", outcome="repaired"}
        values: 0+9x50
    alert_rule_test:
      - {alertname: KvstoreCopiesMissing, eval_time: 20m}
      - alertname: KvstoreCopiesMissing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: engine, instance: "a:1"}
            exp_annotations: {summary: "The engine at a:1 reads blocks whose copies it cannot restore."}
