"""The contracts between services: messages, options, errors, the store's entries and channel set-up."""
