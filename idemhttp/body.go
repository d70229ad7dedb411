package idemhttp

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"

	"github.com/idempotency/idempotency/internal/canon"
)

var errBodyConsumed = errors.New("outer middleware has read the request's body, so a retry cannot be compared with it: " +
	"have that middleware put the body back, and set ContentLength to -1 if it changes the body")

// readBody returns the part of r's body that nobody has read, which is for the handler,
// and the whole body, which is for comparing with a retry.
//
// The two differ if outer middleware has parsed a form, as a CSRF check does. The whole
// body is then rebuilt from that form. A body that was read in any other way is gone,
// and the request is refused, since every such request would look like a retry.
func readBody(w http.ResponseWriter, r *http.Request, limit int64) (unread, whole []byte, err error) {
	if r.ContentLength > limit {
		return nil, nil, &http.MaxBytesError{Limit: limit}
	}
	if r.Body != nil {
		unread, err = io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	}
	if err != nil && !errors.Is(err, http.ErrBodyReadAfterClose) {
		return nil, nil, bodyError(err)
	}
	blank := len(bytes.TrimSpace(unread)) == 0
	short := int64(len(unread)) < r.ContentLength
	switch {
	case (blank || short) && hasParsedForm(r):
		whole, err = rebuildForm(r, limit)
		return unread, whole, bodyError(err)
	case short && (blank || !wasReplaced(r, unread)), err != nil && r.ContentLength != 0:
		return nil, nil, problemMisconfigured.causedBy(errBodyConsumed)
	case blank && r.ContentLength < 0 && r.Header.Get("Content-Type") != "":
		// Without a length, a body that has been read looks the same as an empty one.
		return nil, nil, problemLengthRequired.causedBy(errBodyConsumed)
	}
	return unread, unread, nil
}

// bufferBody returns a copy in memory of the unread part of r's body. Unlike readBody it
// accepts a body that outer middleware has consumed, because nothing is compared with it.
func bufferBody(w http.ResponseWriter, r *http.Request, limit int64) (io.ReadCloser, error) {
	if r.Body == nil || r.Body == http.NoBody {
		return r.Body, nil
	}
	if r.ContentLength > limit && !hasParsedForm(r) {
		return nil, &http.MaxBytesError{Limit: limit}
	}
	unread, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if errors.Is(err, http.ErrBodyReadAfterClose) {
		err = nil
	}
	return newBody(unread), bodyError(err)
}

func newBody(content []byte) io.ReadCloser { return io.NopCloser(bytes.NewReader(content)) }

// bodyError describes a failure to read or hash the body. It returns nil for nil.
func bodyError(err error) error {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); err == nil || tooLarge || errors.Is(err, errTooManyParts) {
		return err
	}
	return problemInvalidBody.causedBy(err)
}

// wasReplaced reports whether a body that is shorter than its ContentLength is whole
// all the same, because outer middleware decompressed or rewrote it.
func wasReplaced(r *http.Request, body []byte) bool {
	_, unzipped := r.Body.(*gzip.Reader)
	return unzipped || r.Header.Get("Content-Encoding") != "" || canon.IsJSON(body)
}

func hasParsedForm(r *http.Request) bool {
	return len(r.PostForm) > 0 || r.MultipartForm != nil && len(r.MultipartForm.File) > 0
}

// rebuildForm encodes the form that was parsed from r's body. Payload gives the result
// the hash that the original body has, unless a text part had headers of its own.
func rebuildForm(r *http.Request, limit int64) ([]byte, error) {
	if formSize(r) > limit {
		return nil, &http.MaxBytesError{Limit: limit}
	}
	_, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if r.MultipartForm == nil || params["boundary"] == "" {
		return []byte(r.PostForm.Encode()), nil
	}
	var body bytes.Buffer
	w := multipart.NewWriter(&body)
	err := w.SetBoundary(params["boundary"])
	for name, values := range r.MultipartForm.Value {
		for _, value := range values {
			err = errors.Join(err, w.WriteField(name, value))
		}
	}
	for _, files := range r.MultipartForm.File {
		for _, file := range files {
			err = errors.Join(err, writeFile(w, file))
		}
	}
	err = errors.Join(err, w.Close())
	return body.Bytes(), err
}

// formSize returns the number of bytes in the names, values and files of r's form.
func formSize(r *http.Request) (size int64) {
	for name, values := range r.PostForm {
		for _, value := range values {
			size += int64(len(name) + len(value))
		}
	}
	if r.MultipartForm != nil {
		for _, files := range r.MultipartForm.File {
			for _, file := range files {
				size += file.Size
			}
		}
	}
	return size
}

func writeFile(w *multipart.Writer, header *multipart.FileHeader) error {
	file, err := header.Open()
	if err != nil {
		return err
	}
	defer file.Close()
	part, err := w.CreatePart(header.Header)
	if err == nil {
		_, err = io.Copy(part, file)
	}
	return err
}
