package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// print writes value as JSON, or rows as a table.
func (t *tool) print(value any, rows ...[]string) error {
	if t.bar != nil && !t.bar.IsFinished() {
		_ = t.bar.Clear()
	}
	if t.json {
		text, err := json.Marshal(value)
		if err == nil {
			_, err = fmt.Fprintln(t.out, escape(string(text)))
		}
		return err
	}
	w := tabwriter.NewWriter(t.out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	return w.Flush()
}

// escape replaces each character that a terminal would obey or hide with its JSON escape.
// It keeps newlines.
func escape(text string) string {
	var b strings.Builder
	for _, r := range text {
		if r == '\n' || strconv.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}

// escapeLine is like escape, and also escapes newlines.
func escapeLine(text string) string { return strings.ReplaceAll(escape(text), "\n", `\n`) }

// formatCell quotes a user's text if it has spaces or special characters, or could be taken for no value.
func formatCell(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text || text == "" || text == "-" || strings.Contains(text, " ") {
		return quoted
	}
	return text
}

func formatOptionalCell(text string) string {
	if text == "" {
		return "-"
	}
	return formatCell(text)
}

func formatTimeCell(t time.Time, none string) string {
	if t.IsZero() {
		return none
	}
	return t.Format(time.RFC3339)
}

// secrets finds a password in a URL that was typed in the wrong place.
var secrets = regexp.MustCompile(`(?i)(://[^:/\s]*:)\S*(@)|(password=)[^&;\s"]*`)

func formatSafeMessage(err error) string {
	return escape(secrets.ReplaceAllString(err.Error(), "$1${3}xxxxx$2"))
}

// startProgress returns a bar that shows only on a terminal. It spins until it has a total.
func (t *tool) startProgress(description string) *progressbar.ProgressBar {
	f, ok := t.errOut.(*os.File)
	t.bar = progressbar.NewOptions64(-1,
		progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionSetVisibility(ok && term.IsTerminal(int(f.Fd()))),
		progressbar.OptionSetWriter(t.errOut),
		progressbar.OptionSetDescription(description),
		progressbar.OptionShowCount(),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish())
	return t.bar
}
