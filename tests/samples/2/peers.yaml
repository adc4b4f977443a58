# Written by `p2p-gnb local`. Its keys and ports were for that run alone.
peers:
  - name: peer-1
    address: 127.0.0.1:35267
    public_key: p2pgnb1-dedmal7qrzxc2r7ndt5hfigtujmjwasvevqirtq2on2hfm4r6db7xa7w
  - name: peer-2
    address: 127.0.0.1:38549
    public_key: p2pgnb1-sbk6h6qn55i5xo7a3ecojojtp4sgxohoac4af2hrgaq7c32zfbnw4m75
quorum: all
timeout: 10m
schema:
  label: y
  classes: [a, b]
  outcomes:
    - {name: k, categories: [u, v]}
  features:
    - x
study:
  - {name: one, kind: naive-bayes, var_smoothing: 1e-09, alpha: 1.0}
  - {name: two, kind: logistic, outcome: k, C: 1.0, averaging: gradients, tol: 1e-10, max_rounds: 1000}
evaluation:
  holdout: 0.0
  seed: 0
