"""Guesses tokens ahead, so that one read of the weights can confirm several."""
