groups:
  - name: kvkeep
    rules:
      - alert: KvkeepDown
        expr: up{job="kvkeep"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "kvkeep on {{ $labels.instance }} does not respond"
          description: Run `kvkeep doctor` there, and read the daemon's log.

      - alert: KvkeepServerCrashed
        expr: increase(kvkeep_crashes_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The server on {{ $labels.instance }} crashed or was killed, and was replaced"
          description: The daemon's log has its exit status, and shows whether a pool was dropped.

      - alert: KvkeepCrashLooping
        expr: kvkeep_crashes_total - min_over_time(kvkeep_crashes_total[15m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "The server on {{ $labels.instance }} crashed {{ $value }} times in 15 minutes"
          description: Clients pause at each crash. Look in the logs for GPU errors and OOM kills.

      - alert: KvkeepConfigurationNotApplied
        expr: kvkeep_config_problems > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not match its configuration file"
          description: The daemon's log names each difference.

      - alert: KvkeepOutOfPages
        expr: rate(kvkeep_refusals_total{reason="out_of_pages"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} keeps running out of pages"
          description: Live sequences or leased pages fill it. Grow it, or admit fewer at once.

      - alert: KvkeepPagesQuarantined
        expr: kvkeep_pages{state="quarantined"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} has quarantined pages"
          description: A worker is stopped, hung or has outlived its scheduler. The pages are freed when its process exits.

      - alert: KvkeepStepsFailing
        expr: rate(kvkeep_failed_steps_total[5m]) > 0.01 * rate(kvkeep_steps_total[5m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of steps fail in pool {{ $labels.pool }} on {{ $labels.instance }}"
          description: Workers are dying, or raising errors within steps. Read the engines' logs.

      - alert: KvkeepStepsSlow
        expr: histogram_quantile(0.99, rate(kvkeep_step_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Steps in pool {{ $labels.pool }} on {{ $labels.instance }} are slow"
          description: The p99 step latency exceeds 10 ms. The daemon may lack an idle core.

      - alert: KvkeepTierFailing
        expr: kvkeep_tier_problem > 0 or rate(kvkeep_tier_failed_pages_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }}: its {{ $labels.tier }} tier fails"
          description: Prefixes are recomputed meanwhile. `kvkeep pool describe` gives the cause.

      - alert: KvkeepEventsNotPublished
        expr: kvkeep_event_problems > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} has lost an event stream"
          description: Its router is out of date. `kvkeep pool describe` gives the cause.

      - alert: KvkeepPeerFailing
        expr: kvkeep_peer_silent > 0 or rate(kvkeep_peer_failures_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot fetch from its peer {{ $labels.peer }}"
          description: Prefixes are recomputed meanwhile. Check that peer, and the link to it.

      - alert: KvkeepResizeStuck
        expr: kvkeep_resize_pending > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} has not finished resizing"
          description: Sequences or workers still hold memory beyond the target size.
