"""The protections on the totals: small cells, merged bins, noise, and the ledger of runs."""
