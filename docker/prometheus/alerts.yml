# The nodes' scrape job must be named kvstore. docs/operations.md says what to do about each alert.
# A fault in a cache costs recomputing, so only the loss of all of it is critical.
groups:
  - name: kvstore-nodes
    rules:
      - alert: KvstoreDown
        expr: >-
          sum by (job) (up{job="kvstore"})
          unless on (job) kvstore_state{state=~"serving|degraded|draining"} == 1
          or absent(up{job="kvstore"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node is serving, so engines recompute every prompt.
      - alert: KvstoreNodeDown
        expr: up{job="kvstore"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: KvstoreNodeRestarting
        expr: changes(process_start_time_seconds{job="kvstore"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes."
      - alert: KvstoreShardRestarting
        # Each tenant repeats the node's figures on its shards.
        expr: max without (tenant) (increase(kvstore_shard_restarts_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The shards of {{ $labels.instance }} keep dying."
      - alert: KvstoreShardAway
        expr: max without (tenant) (kvstore_shards_away) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks {{ $value }} of its shards, so most prefixes miss."
      - alert: KvstoreNodeNotReady
        expr: kvstore_state{state!~"serving|degraded"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been {{ $labels.state }} for 30 minutes."
      - alert: KvstoreNodeSlow
        # A match waits for no drive and moves no payload.
        expr: >-
          histogram_quantile(0.99, sum without (lane, method)
            (rate(kvstore_call_seconds_bucket{method=~"Match|Locate"}[5m]))) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 25 ms for the slowest 1% of its lookups."
      - alert: KvstoreClientsTurnedAway
        expr: sum without (lane) (increase(kvstore_turned_away_total[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps turning clients away: {{ $labels.reason }}."

  - name: kvstore-cluster
    rules:
      - alert: KvstoreMemberDown
        # The nodes name the members, so this holds when service discovery has dropped one.
        expr: >-
          max by (job, node_id, address) (kvstore_member_info)
          unless on (job, node_id) kvstore_node_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The member {{ $labels.node_id }}, last at {{ $labels.address }}, is not serving."
      - alert: KvstoreDuplicateNodeId
        expr: count by (job, node_id) (max by (job, node_id, instance) (kvstore_node_info)) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have the id {{ $labels.node_id }}, and clients use only one."
      - alert: KvstoreTooFewHosts
        # For each node: its cluster's copies, against the hosts of the members that are serving.
        expr: >-
          max by (job, tenant) (kvstore_replicas > on (job, instance, tenant)
            count by (job, instance, tenant) (count by (job, instance, tenant, host_id) (
              kvstore_member_info * on (job, node_id) group_left (host_id)
              topk by (job, node_id) (1, kvstore_node_info))))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "There are too few hosts to keep {{ $value }} copies of a block apart."
      - alert: KvstoreBlocksHidden
        expr: sum without (tenant) (kvstore_unconfirmed_blocks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has hidden its blocks since it restarted."
      - alert: KvstoreErasuresPending
        expr: max by (job, node_id, address) (kvstore_member_missed_erasures) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} may still have the bytes of blocks that were erased."
      - alert: KvstoreCopiesMissing
        expr: sum without (outcome) (rate(kvstore_client_short_blocks_total{outcome="left"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The engine at {{ $labels.instance }} reads blocks whose copies it cannot restore."
      - alert: KvstoreBlocksShort
        expr: >-
          max by (job, tenant) (kvstore_cluster_short_blocks / kvstore_cluster_blocks
          and kvstore_survey_age_seconds < 300) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the cluster's blocks are short of copies."

  - name: kvstore-drives
    rules:
      - alert: KvstoreNoWorkingDrive
        # While a shard is away, its node is degraded too, and its drives count as failed.
        expr: kvstore_state{state="degraded"} == 1 unless on (job, instance) kvstore_shards_away > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no working drive, and serves from RAM alone."
      - alert: KvstoreDriveFailed
        expr: kvstore_drive_state{state="failed"} == 1 unless on (job, instance) kvstore_shards_away > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} is out of use."
      - alert: KvstoreDriveReturned
        # A failure may be over between two scrapes.
        expr: >-
          increase(kvstore_drive_failures_total[1h]) > 0
          unless ignoring (state) kvstore_drive_state{state="failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} failed, and has come back."
      - alert: KvstoreDriveStalling
        expr: avg_over_time(kvstore_drive_state{state="stalled"}[10m]) > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} often takes over 1 s to answer."
      - alert: KvstoreDriveErrors
        expr: >-
          increase(kvstore_drive_errors_total[15m]) > 0
          unless ignoring (state) kvstore_drive_state{state="failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} has failed reads or writes."
      - alert: KvstoreDriveWearing
        # Most data-centre drives are rated for 1 or 3 drive writes a day.
        expr: >-
          increase(kvstore_drive_written_bytes_total[1d]) / kvstore_drive_size_bytes > 3
          unless kvstore_drive_write_budget_bytes > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} is overwritten more than 3 times a day."
      - alert: KvstoreWriteBudgetSpent
        expr: kvstore_drive_written_today_bytes / (kvstore_drive_write_budget_bytes > 0) > 0.95
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.drive }} on {{ $labels.instance }} has used up today's writes."
      - alert: KvstoreChecksumFailures
        expr: increase(kvstore_corrupt_blocks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Blocks on {{ $labels.instance }} failed their checksums, and were dropped."

  - name: kvstore-traffic
    rules:
      - alert: KvstorePutsRefused
        expr: >-
          rate(kvstore_refused_blocks_total{reason=~"no_headroom|no_room"}[5m])
          > ignoring (reason) group_left 0.05 * rate(kvstore_stored_blocks_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is refusing blocks: {{ $labels.reason }}."
      - alert: KvstoreReadsCut
        expr: >-
          rate(kvstore_refused_blocks_total{reason="deadline"}[5m])
          > ignoring (reason) 0.05 * sum without (tier) (rate(kvstore_hits_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds blocks that it cannot deliver in time."
      - alert: KvstoreIndexFull
        expr: >-
          kvstore_blocks > 0.95 * kvstore_max_blocks
          and max without (tier) (kvstore_used_bytes) < 0.8 * max without (tier) (kvstore_size_bytes)
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} has free space that its index cannot use."
      - record: kvstore:matched:ratio30m
        expr: >-
          sum by (job, tenant) (rate(kvstore_matched_blocks_total[30m]))
          / (sum by (job, tenant)
            (rate(kvstore_matched_blocks_total[30m]) + rate(kvstore_unmatched_blocks_total[30m])) > 1)
      - alert: KvstoreHitRateFell
        expr: kvstore:matched:ratio30m < 0.5 * avg_over_time(kvstore:matched:ratio30m[1d])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Lookups find less than half of what they usually do.
      - alert: KvstoreClientFailing
        expr: increase(kvstore_client_problems_total{kind=~"timeouts|failures|denied|wrong_sizes"}[5m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine at {{ $labels.instance }} keeps missing through {{ $labels.kind }}."
