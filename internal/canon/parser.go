package canon

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"math"
	"slices"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// parser rewrites valid JSON into the canonical form, in which each value delimits itself:
//
//	object   '{', and the SHA-256 of its members, sorted by the canonical form of their names
//	array    '[', the elements and ']'
//	string   '"', a 32-bit length and the unescaped bytes
//	number   '#', the sign, the significant digits, 'e', the exponent and ';'
//	literal  its first letter
type parser struct {
	text    []byte
	offset  int    // offset is where the unparsed text starts. Reslicing text would cost a write barrier.
	out     []byte // out is the canonical form, with emptyObjectMarker for each empty object.
	members []span // members are those of all open objects.
}

// span is a range of parser.out. Its offsets are 32 bits wide to limit the memory of an
// object with many members.
type span struct{ start, end uint32 }

const (
	stringHeaderSize = 5
	objectSize       = 1 + sha256.Size

	// maxExpansion bounds the size of parser.out for each byte of text. The worst case is
	// `{"":0},`, which becomes objectSize bytes.
	maxExpansion = 5
	// minMemberSize is the length of `"":0,`.
	minMemberSize = 5
)

// hashText returns the hash of p.text. It does not recurse, so a level of nesting costs a
// few integers and no stack frame.
func (p *parser) hashText() [sha256.Size]byte {
	const array = -1
	containers := make([]int32, 0, 32) // Each is array, or the index in members of an object's first.
	p.members = make([]span, 0, 16)
	p.out = append(p.out, 'j')
	for p.offset < len(p.text) {
		p.reserveOutput(objectSize)
		size := 1
		switch c := p.text[p.offset]; c {
		case ' ', '\t', '\r', '\n', ':':
			for rest := p.unparsed(); size < len(rest) && rest[size] == ' '; {
				size++
			}
		case '{':
			containers = append(containers, int32(len(p.members)))
			p.beginMember()
		case '[':
			containers = append(containers, array)
			p.out = append(p.out, c)
		case ',':
			if containers[len(containers)-1] != array {
				p.endMember()
				p.beginMember()
			}
		case '}':
			p.closeObject(int(containers[len(containers)-1]))
			containers = containers[:len(containers)-1]
		case ']':
			containers = containers[:len(containers)-1]
			p.out = append(p.out, c)
		case 't', 'n':
			size = len("true")
			p.out = append(p.out, c)
		case 'f':
			size = len("false")
			p.out = append(p.out, c)
		case '"':
			p.parseString()
			continue
		default:
			p.parseNumber()
			continue
		}
		p.offset += size
	}
	return hashSpans(p.out, []span{{0, uint32(len(p.out))}})
}

func (p *parser) unparsed() []byte { return p.text[p.offset:] }

// reserveOutput makes room for size more bytes. It grows out once, to the most that the
// remaining text can need, because append's repeated growth allocates five times as much.
func (p *parser) reserveOutput(size int) {
	if cap(p.out)-len(p.out) < size {
		p.out = append(make([]byte, 0, len(p.out)+maxExpansion*len(p.unparsed())+4*objectSize), p.out...)
	}
}

func (p *parser) beginMember() {
	if len(p.members) == cap(p.members) {
		remainingCount := min(bytes.Count(p.unparsed(), []byte(":")), len(p.unparsed())/minMemberSize)
		p.members = slices.Grow(p.members, remainingCount+2)
	}
	p.members = append(p.members, span{start: uint32(len(p.out))})
}

func (p *parser) endMember() { p.members[len(p.members)-1].end = uint32(len(p.out)) }

// closeObject replaces the members from firstMember on with their hash, so that no byte is
// hashed twice however deep the nesting is.
func (p *parser) closeObject(firstMember int) {
	p.endMember()
	members := p.members[firstMember:]
	p.members = p.members[:firstMember]
	start := int(members[0].start)
	if start == len(p.out) {
		p.out = append(p.out, emptyObjectMarker)
		return
	}
	out := p.out
	slices.SortFunc(members, func(a, b span) int {
		nameA, nameB := out[a.start:], out[b.start:]
		sizeA, sizeB := stringSize(nameA), stringSize(nameB)
		if sizeA != sizeB {
			return sizeA - sizeB
		}
		if order := bytes.Compare(nameA[stringHeaderSize:sizeA], nameB[stringHeaderSize:sizeB]); order != 0 {
			return order
		}
		return cmp.Compare(a.start, b.start) // Repeated names keep their order.
	})
	sum := hashSpans(out, members)
	p.out = p.out[:start]
	p.out = append(p.out, '{')
	p.out = append(p.out, sum[:]...)
}

// stringSize returns the size of the canonical string at the start of b, with its header.
func stringSize(b []byte) int { return stringHeaderSize + int(binary.BigEndian.Uint32(b[1:])) }

// parseString does its own unescaping, because encoding/json would turn every lone
// surrogate and invalid byte into the same character.
func (p *parser) parseString() {
	p.out = append(p.out, '"', 0, 0, 0, 0)
	start := len(p.out)
	p.offset++
	for {
		rest := p.unparsed()
		size := indexQuoteOrBackslash(rest)
		p.reserveOutput(size + utf8.UTFMax)
		p.out = append(p.out, rest[:size]...)
		p.offset += size
		if rest[size] == '"' {
			break
		}
		p.parseEscape()
	}
	p.offset++
	binary.BigEndian.PutUint32(p.out[start-4:], uint32(len(p.out)-start))
}

// indexQuoteOrBackslash is several times faster than bytes.IndexAny on short strings.
func indexQuoteOrBackslash(text []byte) int {
	i := 0
	for text[i] != '"' && text[i] != '\\' {
		i++
	}
	return i
}

var unescapedBytes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

func (p *parser) parseEscape() {
	if c := p.text[p.offset+1]; c != 'u' {
		p.out = append(p.out, unescapedBytes[c])
		p.offset += 2
		return
	}
	r := parseCodeUnit(p.unparsed())
	p.offset += 6
	if utf16.IsSurrogate(r) && bytes.HasPrefix(p.unparsed(), []byte(`\u`)) {
		if pair := utf16.DecodeRune(r, parseCodeUnit(p.unparsed())); pair != utf8.RuneError {
			r = pair
			p.offset += 6
		}
	}
	if utf16.IsSurrogate(r) {
		p.out = append(p.out, 0, 0xff, byte(r>>8), byte(r))
	} else {
		p.out = utf8.AppendRune(p.out, r)
	}
}

// parseCodeUnit returns the value of the \uXXXX at the start of text.
func parseCodeUnit(text []byte) rune {
	var unit [2]byte
	_, _ = hex.Decode(unit[:], text[2:6]) // The text is valid.
	return rune(binary.BigEndian.Uint16(unit[:]))
}

func (p *parser) parseNumber() {
	rest := p.unparsed()
	mantissaSize := countMantissaBytes(rest)
	size := mantissaSize
	if size < len(rest) && (rest[size] == 'e' || rest[size] == 'E') {
		size += 2 // The second byte is a sign or a digit.
		size += countMantissaBytes(rest[size:])
	}
	p.reserveOutput(size + objectSize)
	literal := rest[:size]
	p.offset += size

	p.out = append(p.out, '#')
	exponent, isInRange := int64(0), true
	if size > mantissaSize {
		exponent, isInRange = parseExponent(literal[mantissaSize+1:])
	}
	if isInRange {
		p.out = appendDecimal(p.out, literal[:mantissaSize], exponent)
	} else {
		p.out = append(append(p.out, '!'), literal...) // It is compared as it is spelled.
	}
	p.out = append(p.out, ';')
}

// countMantissaBytes returns how many leading bytes of text are digits, points or minus signs.
func countMantissaBytes(text []byte) int {
	for i, c := range text {
		if (c < '0' || c > '9') && c != '.' && c != '-' {
			return i
		}
	}
	return len(text)
}

// parseExponent is strconv.ParseInt for 32 bits, without the allocation of its error.
func parseExponent(text []byte) (exponent int64, isInRange bool) {
	for _, c := range text {
		if c >= '0' && exponent <= -math.MinInt32 {
			exponent = exponent*10 + int64(c-'0')
		}
	}
	if text[0] == '-' {
		exponent = -exponent
	}
	return exponent, exponent >= math.MinInt32 && exponent <= math.MaxInt32
}

// appendDecimal appends the sign, the significant digits and the power of ten of
// mantissa × 10^exponent. It appends nothing for zero.
func appendDecimal(out, mantissa []byte, exponent int64) []byte {
	start := len(out)
	if mantissa[0] == '-' {
		out = append(out, '-')
		mantissa = mantissa[1:]
	}
	firstDigit := len(out)
	for i, c := range mantissa {
		if c == '.' {
			exponent -= int64(len(mantissa) - i - 1)
		} else if c != '0' || len(out) > firstDigit {
			out = append(out, c)
		}
	}
	if len(out) == firstDigit {
		return out[:start]
	}
	for out[len(out)-1] == '0' {
		out = out[:len(out)-1]
		exponent++
	}
	if exponent == 0 {
		return append(out, 'e', '0')
	}
	return strconv.AppendInt(append(out, 'e'), exponent, 10)
}
