"""One secure sum for any purpose, and the gate that all of a site's figures leave by."""
