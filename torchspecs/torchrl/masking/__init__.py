"""`with_mask`: writes masks, enforces them, and makes random actions obey them."""
