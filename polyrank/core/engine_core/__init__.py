"""The engine core (scheduler, runner and ranks), and the clients through which the front end reaches it."""
