# The keys are made from seeds of all 0, all 1 and all 2. They protect nothing.
format: 1
federation: sample
peers:
  - name: ana
    address: 127.0.0.1:29101
    public_key: p2pgnb1-hnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iutlxs6
  - name: ben
    public_key: p2pgnb1-rkeohxlubhyzl7ks3mwtzos5olfgocn7dwkbeg7toseadnapn5ocmysi
  - name: hub
    address: 127.0.0.1:29102
    public_key: p2pgnb1-qe4xodvipulv6vvdkrtmgtd6ztfy3curwtxdpis56yhvxd6jwokpaqe5
    relay: true
quorum: all
timeout: 1m
schema:
  label: y
  classes: {a: [0], b: [1, 2]}
  missing: ["?"]
  features:
    - {name: x, aliases: [size], missing: [-1], bounds: [0, 10]}
    - {name: k, categories: [u, v]}
model:
  kind: naive-bayes
  var_smoothing: 1e-9
  alpha: 1
  priors: [0.5, 0.5]
evaluation:
  holdout: 0.3
  seed: 0
privacy:
  min_count: 2
