package idemgrpc

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// maxAnyDepth is the number of nested Any messages that Payload normalises. Each level
// copies the levels inside it, so without a limit the cost would be quadratic.
const maxAnyDepth = 8

// Payload is the default rule for what a retry must repeat: the method and the request, with
// map entries in any order. That includes the content of an Any whose type the program links.
// Any other Any must match byte for byte.
func Payload(method string, request proto.Message) (any, error) {
	hasAny := false
	if request != nil {
		visitAnys(request.ProtoReflect(), func(protoreflect.Message) { hasAny = true })
	}
	if hasAny {
		request = proto.Clone(request) // The handler gets the request as it was sent.
		normalizeAnys(request.ProtoReflect(), maxAnyDepth)
	}
	return marshalCall(method, request)
}

// marshalCall encodes a call without changing any Any. Earlier releases stored the hash of this.
func marshalCall(method string, request proto.Message) ([]byte, error) {
	return proto.MarshalOptions{Deterministic: true}.MarshalAppend(append([]byte(method), 0), request)
}

// normalizeAnys re-encodes deterministically each Any in m whose content it can decode, down
// to depth levels of nesting.
func normalizeAnys(m protoreflect.Message, depth int) {
	if depth == 0 {
		return
	}
	visitAnys(m, func(wrapper protoreflect.Message) {
		fields := wrapper.Descriptor().Fields()
		typeURL, value := fields.ByName("type_url"), fields.ByName("value")
		contentType, err := protoregistry.GlobalTypes.FindMessageByURL(wrapper.Get(typeURL).String())
		if err != nil {
			return
		}
		content := contentType.New()
		if proto.Unmarshal(wrapper.Get(value).Bytes(), content.Interface()) != nil {
			return
		}
		normalizeAnys(content, depth-1)
		if encoded, err := (proto.MarshalOptions{Deterministic: true}).Marshal(content.Interface()); err == nil {
			wrapper.Set(value, protoreflect.ValueOfBytes(encoded))
		}
	})
}

// visitAnys calls visit for each Any in m, or for m if it is one. It does not look inside an Any.
func visitAnys(m protoreflect.Message, visit func(protoreflect.Message)) {
	if m.Descriptor().FullName() == "google.protobuf.Any" {
		visit(m)
		return
	}
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil, field.IsMap() && field.MapValue().Message() == nil:
		case field.IsMap():
			value.Map().Range(func(_ protoreflect.MapKey, entry protoreflect.Value) bool {
				visitAnys(entry.Message(), visit)
				return true
			})
		case field.IsList():
			for i := range value.List().Len() {
				visitAnys(value.List().Get(i).Message(), visit)
			}
		default:
			visitAnys(value.Message(), visit)
		}
		return true
	})
}
