package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// rejectEmptyFlags fails on a flag with an empty value, which usually comes from an unset shell
// variable. Taking it as absent would select another database, every key, or no result.
func rejectEmptyFlags(c *cobra.Command, _ []string) (err error) {
	c.Flags().Visit(func(flag *pflag.Flag) {
		mayBeEmpty := slices.Contains([]string{"body", "grpc-message"}, flag.Name)
		value := flag.Value.String()
		if value == "" && !mayBeEmpty || flag.Value.Type() == "stringSlice" && value == "[]" {
			err = fmt.Errorf("--%s is empty: give a value, or leave the flag out", flag.Name)
		}
	})
	return err
}

// readList calls parse for each line that is not blank in the file at path, or in standard
// input if path is "-". It keeps a line's spaces, since they are significant in keys and scopes.
func (t *tool) readList(path string, parse func(line string) error) error {
	input, name := t.in, "standard input"
	if path != "-" {
		file, err := os.Open(path) //nolint:gosec // The operator names the file.
		if err != nil {
			return err
		}
		defer file.Close()
		input, name = file, path
	}
	if err := parseLines(input, parse); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func parseLines(input io.Reader, parse func(line string) error) error {
	const maxLineSize = 4 << 20 // A line of list --json holds a flow's steps.
	scanner := bufio.NewScanner(transform.NewReader(input, unicode.BOMOverride(transform.Nop)))
	scanner.Buffer(nil, maxLineSize)
	scanner.Split(scanLine)
	lineNumber, isEmpty := 1, true
	for ; scanner.Scan(); lineNumber++ {
		line := strings.TrimPrefix(scanner.Text(), "\ufeff") // Concatenated files have several byte order marks.
		if strings.TrimSpace(line) == "" {
			continue
		}
		isEmpty = false
		if err := parse(line); err != nil {
			return fmt.Errorf("line %d: %w", lineNumber, err)
		}
	}
	if err := scanner.Err(); err != nil {
		return fmt.Errorf("line %d: %w", lineNumber, err)
	}
	if isEmpty {
		return errEmptyList
	}
	return nil
}

var errEmptyList = errors.New("the list is empty")

// scanLine is bufio.ScanLines, except that a lone CR also ends a line.
func scanLine(data []byte, atEOF bool) (advance int, line []byte, err error) {
	end := bytes.IndexAny(data, "\r\n")
	if end >= 0 && end+1 < len(data) && data[end] == '\r' && data[end+1] != '\n' {
		return end + 1, data[:end], nil
	}
	return bufio.ScanLines(data, atEOF)
}
