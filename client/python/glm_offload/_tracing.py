"""The W3C trace context of OpenTelemetry's current span."""

import sys


def current_traceparent() -> str:
    """Empty without a span. A program that has not imported OpenTelemetry has none."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return ""
    try:
        span = trace.get_current_span()
        if span is trace.INVALID_SPAN:
            return ""
    except AttributeError:  # Another thread is still importing it.
        return ""
    context = span.get_span_context()
    if not context.is_valid:
        return ""
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
