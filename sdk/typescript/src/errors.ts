/** The server refused a request, or could not be reached. */
export class UsrunError extends Error {
  override name = "UsrunError";

  constructor(
    message: string,
    /** The server's, such as `not_found` or `quota`, or else `unreachable`. */
    readonly code = "unreachable",
    /** For a file operation, the name of Linux's error, such as `EISDIR`. */
    readonly errno?: string,
  ) {
    super(message);
  }
}

export function refusal(status: number | undefined, body: string): UsrunError {
  try {
    const { message, code, errno } = JSON.parse(body) as Partial<UsrunError>;
    if (message !== undefined && code !== undefined) return new UsrunError(message, code, errno);
  } catch {
    // A proxy's page, most likely.
  }
  const start = JSON.stringify(body.slice(0, 200));
  return new UsrunError(`something other than usrun answered with ${status}: ${start}`);
}
