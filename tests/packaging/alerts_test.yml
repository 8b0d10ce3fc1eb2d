# Input for `promtool test rules`. Each test has a series that must fire the alert,
# and a similar series that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: KvkeepDown fires for an outage but not for a restart
    interval: 1m
    input_series:
      - { series: 'up{job="kvkeep", instance="bad"}', values: 1 0x5 }
      - { series: 'up{job="kvkeep", instance="good"}', values: 1 1 1 0 0 1 }
      - { series: 'up{job="other", instance="other"}', values: 0x5 }
    alert_rule_test:
      - alertname: KvkeepDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: kvkeep, instance: bad, severity: critical }
            exp_annotations:
              summary: kvkeep on bad does not respond
              description: Run `kvkeep doctor` there, and read the daemon's log.

  - name: one crash is a warning, three are critical, and old crashes expire
    interval: 1m
    input_series:
      - { series: 'kvkeep_crashes_total{instance="once"}', values: 0x5 1x30 }
      - { series: 'kvkeep_crashes_total{instance="often"}', values: 0x5 1 2 3x30 }
      - { series: 'kvkeep_crashes_total{instance="long ago"}', values: 7x40 }
      - { series: 'kvkeep_crashes_total{instance="rebooted"}', values: 7x5 0x30 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="KvkeepServerCrashed", instance="once"}', value: 1 }
          - { labels: '{alertname="KvkeepServerCrashed", instance="often"}', value: 1 }
          - { labels: '{alertname="KvkeepCrashLooping", instance="often"}', value: 1 }
      - { expr: *firing, eval_time: 30m, exp_samples: [] }

  - name: persistent conditions fire and transient ones do not
    interval: 1m
    input_series:
      - { series: 'kvkeep_config_problems{instance="bad"}', values: 1x35 }
      - { series: 'kvkeep_config_problems{instance="good"}', values: 0x32 1x3 }
      - { series: 'kvkeep_pages{instance="bad", state="quarantined"}', values: 4x35 }
      - { series: 'kvkeep_pages{instance="good", state="quarantined"}', values: 0x30 4x5 }
      - { series: 'kvkeep_pages{instance="good", state="held"}', values: 4x35 }
      - { series: 'kvkeep_resize_pending{instance="bad"}', values: 1x35 }
      - { series: 'kvkeep_resize_pending{instance="good"}', values: 0x15 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="KvkeepConfigurationNotApplied", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvkeepPagesQuarantined", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvkeepResizeStuck", instance="bad"}', value: 1 }

  - name: only sustained out-of-pages rejections fire
    interval: 1m
    input_series:
      - { series: 'kvkeep_refusals_total{instance="bad", reason="out_of_pages"}', values: 0+5x20 }
      - { series: 'kvkeep_refusals_total{instance="good", reason="out_of_pages"}', values: 0x16 99x4 }
      - { series: 'kvkeep_refusals_total{instance="good", reason="invalid"}', values: 0+5x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="KvkeepOutOfPages", instance="bad"}', value: 1 }

  - name: 2% of failed or slow steps fire, and 0.5% do not
    interval: 1m
    input_series:
      - { series: 'kvkeep_steps_total{instance="bad"}', values: 0+1000x20 }
      - { series: 'kvkeep_failed_steps_total{instance="bad"}', values: 0+20x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="bad", le="0.01"}', values: 0+980x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="bad", le="0.1"}', values: 0+1000x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="bad", le="+Inf"}', values: 0+1000x20 }
      - { series: 'kvkeep_steps_total{instance="good"}', values: 0+1000x20 }
      - { series: 'kvkeep_failed_steps_total{instance="good"}', values: 0+5x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="good", le="0.01"}', values: 0+995x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="good", le="0.1"}', values: 0+1000x20 }
      - { series: 'kvkeep_step_seconds_bucket{instance="good", le="+Inf"}', values: 0+1000x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="KvkeepStepsFailing", instance="bad"}', value: 1 }
          - { labels: '{alertname="KvkeepStepsSlow", instance="bad"}', value: 1 }

  - name: a tier, an event stream or a peer is unavailable or fails repeatedly
    interval: 1m
    input_series:
      - { series: 'kvkeep_tier_problem{instance="off"}', values: 1x20 }
      - { series: 'kvkeep_tier_failed_pages_total{instance="losing"}', values: 0+1x20 }
      - { series: 'kvkeep_tier_problem{instance="good"}', values: 0x20 }
      - { series: 'kvkeep_tier_failed_pages_total{instance="good"}', values: 0x17 1x3 }
      - { series: 'kvkeep_event_problems{instance="off"}', values: 1x20 }
      - { series: 'kvkeep_event_problems{instance="good"}', values: 0x17 1x3 }
      - { series: 'kvkeep_peer_silent{instance="off"}', values: 1x20 }
      - { series: 'kvkeep_peer_failures_total{instance="losing"}', values: 0+1x20 }
      - { series: 'kvkeep_peer_silent{instance="good"}', values: 0x20 }
      - { series: 'kvkeep_peer_failures_total{instance="good"}', values: 0x17 1x3 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="KvkeepTierFailing", instance="off"}', value: 1 }
          - { labels: '{alertname="KvkeepTierFailing", instance="losing"}', value: 1 }
          - { labels: '{alertname="KvkeepEventsNotPublished", instance="off"}', value: 1 }
          - { labels: '{alertname="KvkeepPeerFailing", instance="off"}', value: 1 }
          - { labels: '{alertname="KvkeepPeerFailing", instance="losing"}', value: 1 }
