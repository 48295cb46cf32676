/* The one type that Rust lacks. Values travel as the bytes of the platform's long double. */
#include <string.h>

_Static_assert(sizeof(long double) == 16, "weft needs a 16-byte long double");

static long double load(const void *from)
{
	long double value;

	memcpy(&value, from, sizeof(value));
	return value;
}

/* Sets *a to *a + *b, *a - *b or *a * *b, for the operators '+', '-' and '*'. */
void weft_long_double_apply(void *a, int operator, const void *b)
{
	union { long double value; unsigned char bytes[16]; } result = { .bytes = { 0 } };
	long double x = load(a), y = load(b);

	result.value = operator == '+' ? x + y : operator == '-' ? x - y : x * y;
	memcpy(a, result.bytes, sizeof(result));
}

/* Returns -1, 0 or 1, or 2 if either value is not a number. */
int weft_long_double_compare(const void *a, const void *b)
{
	long double x = load(a), y = load(b);

	return x < y ? -1 : x == y ? 0 : x > y ? 1 : 2;
}

void weft_long_double_from_int(void *a, int value)
{
	long double result = value;

	memcpy(a, &result, sizeof(result));
}
