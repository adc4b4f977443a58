model: {kind: custom}
peers:
  - name: ana
    address: 127.0.0.1:29101
    public_key: p2pgnb1-hnvcppgow2sc2yvdvdicu3ynonsteflxdxrehjr2ybekdc2z3iutlxs6
  - name: ben
    address: 127.0.0.1:29102
    public_key: p2pgnb1-rkeohxlubhyzl7ks3mwtzos5olfgocn7dwkbeg7toseadnapn5ocmysi
