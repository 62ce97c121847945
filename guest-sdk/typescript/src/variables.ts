/** Settings and secrets, which the operator gives to the app when it starts. */

import * as host from "fermyon:spin/variables@2.0.0";
import { translating } from "./host.js";

/** The component has no variable of that name. */
export class VariableError extends Error {
  override name = "VariableError";
}

const callHost = translating((failure: host.Error) => new VariableError(failure.val));

/** An entry of the component's `variables` table. */
export function get(name: string): string {
  return callHost(() => host.get(name));
}
