package idemhttp

import (
	"crypto/sha256"
	"encoding/hex"
	"net/http"
)

// sendRedirected sends r, which http.Client built from a 307 or 308 without the key that the
// transport had set. It keeps that key, because an earlier attempt may have taken effect.
//
// If the redirect came from behind the middleware, it is the key's stored response, and the
// new path gets TypeMismatch. Only then does r get a second key, derived from the first.
func (t *transport) sendRedirected(r *http.Request) (*http.Response, error) {
	previous := r.Response.Request
	key := t.readKey(previous)
	response, err := t.sendWithRetry(t.withKey(r, key))
	if err != nil || response.StatusCode != http.StatusUnprocessableEntity ||
		readProblemType(response) != TypeMismatch || !t.isStoredRedirect(previous) {
		return response, err
	}
	_ = response.Body.Close()
	rewound, err := rewindRequest(r)
	if err != nil {
		return nil, err
	}
	digest := sha256.Sum256([]byte(key))
	return t.sendWithRetry(t.withKey(rewound, hex.EncodeToString(digest[:16])))
}

// isStoredRedirect repeats r, and reports whether the server replays a redirect for its key.
func (t *transport) isStoredRedirect(r *http.Request) bool {
	rewound, err := rewindRequest(r)
	if err != nil {
		return false
	}
	response, err := t.sendWithRetry(rewound)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return isReplay(response) && (response.StatusCode == http.StatusTemporaryRedirect || response.StatusCode == http.StatusPermanentRedirect)
}
