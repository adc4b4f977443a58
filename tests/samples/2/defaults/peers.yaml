peers:
  - {name: ana, address: "127.0.0.1:29111", public_key: p2pgnb1-hnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iutlxs6}
  - {name: ben, address: "127.0.0.1:29112", public_key: p2pgnb1-rkeohxlubhyzl7ks3mwtzos5olfgocn7dwkbeg7toseadnapn5ocmysi}
  - {name: cleo, address: "127.0.0.1:29113", public_key: p2pgnb1-qe4xodvipulv6vvdkrtmgtd6ztfy3curwtxdpis56yhvxd6jwokpaqe5}
schema:
  outcomes:
    - grade
    - {name: status, formula: 1 + (grade == 2), categories: [1, 2]}
  features: [age]
study:
  - {name: odds, kind: regression, outcome: status}
  - {name: rate, kind: regression, outcome: grade, family: poisson}
