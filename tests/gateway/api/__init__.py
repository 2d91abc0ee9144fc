"""Being a package lets these modules share one mesh, which stops when the last of them has run."""
