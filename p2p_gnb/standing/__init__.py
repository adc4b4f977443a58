"""A standing federation: nodes that stay up, and run each study that the sites approve.

Theory of operation
-------------------

All that the peers tell each other about studies is signed *statements*: a proposal, a site's
answer, the end of a run, the results sealed for an analyst. Each peer keeps every statement in its
*audit trail*, and copies to its neighbours whatever they lack. The trail only grows, and a study's
state follows from its statements in any order. So a peer that was away, or was killed at any
moment, needs no case of its own: it catches up, and sees what everyone sees.

    proposed --every site approves--> running --signed by all--> finished
        |  ^                           |   |
        |  +-- on hold, or broke off --+   +--> failed
        +--> declined

A site takes part only in a study that it has approved itself, whatever the others say. Every site
picks the next study by the same rule, and then runs it as `node` would. The ring is unchanged: its
messages travel over the standing links, in a *channel* for each study.

Where things are
----------------

    statements.py   What can be said, and how it is signed.
    study.py        The state of one study, as its statements give it.
    trail.py        The audit trail on disk, which the node and the commands share.
    study_file.py   A study file as a proposal, and a proposal as the plan of a run.
    machine.py      The decisions of a node, with no socket or clock. It is made of:
      exchange.py     copying statements, and knowing who is present;
      channels.py     the runs' messages;
      schedule.py     which study runs next.
    server.py       `serve`, which takes a node's options (settings.py) and has three threads:
      network.py      the links, and the machine;
      runner.py       one run after another;
      duties.py       reviews, approvals by trust, and the delivery of results.
    review.py       What a study would do at this site, for a person to sign off.
    trust.py        Whether a study goes beyond what this site has approved before.
    results.py      The files that an analyst gets, and the approvals that are kept with them.
    client.py       What `propose`, `approve` and the other commands do to the trail.
"""
