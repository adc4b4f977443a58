peers:
  - {name: ana, address: "127.0.0.1:29111", public_key: p2pgnb1-hnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iutlxs6}
  - {name: ben, address: "127.0.0.1:29112", public_key: p2pgnb1-rkeohxlubhyzl7ks3mwtzos5olfgocn7dwkbeg7toseadnapn5ocmysi}
  - {name: cleo, address: "127.0.0.1:29113", public_key: p2pgnb1-qe4xodvipulv6vvdkrtmgtd6ztfy3curwtxdpis56yhvxd6jwokpaqe5}
schema:
  label: grade
  classes: {mild: [0], severe: [1, 2]}
  features: [age, {name: ward, categories: [u, v, w, x]}]
evaluation: {holdout: 0}
