"""`with_missions`: assigns a mission to each agent at every reset."""
