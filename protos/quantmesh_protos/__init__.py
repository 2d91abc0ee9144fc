"""The contracts between the services: messages, options, errors and the store's entries.

`runtime/` holds what every service needs in order to run. It may import the contracts, and they never import it.
"""
